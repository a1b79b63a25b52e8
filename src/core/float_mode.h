// Fixes a thread's rounding and subnormal modes for a scope, so that results do not depend on
// what the caller, or another library, left in them.
#pragma once

#ifdef __SSE2__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace kvattn {

// Flushing spares kernels the slow subnormal path of x86 processors; elsewhere it changes nothing.
enum class Subnormals { keep, flush };

class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

#ifdef __SSE2__
  explicit FloatMode(Subnormals subnormals) : saved_(_mm_getcsr()) {
    constexpr unsigned kNoTraps = 0x1F80;
    constexpr unsigned kFlushInputsAndResults = 0x8040;
    _mm_setcsr(subnormals == Subnormals::flush ? kNoTraps | kFlushInputsAndResults : kNoTraps);
  }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  explicit FloatMode(Subnormals /*subnormals*/) {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace kvattn
