#include "backends/cpu/processor.h"

#include <array>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace kvattn::cpu {

#ifdef __x86_64__

unsigned processor_features() {
  __builtin_cpu_init();
  std::array<unsigned, 4> basic{};
  __get_cpuid(1, basic.data(), &basic[1], &basic[2], &basic[3]);
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (basic[2] & bit_F16C) != 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = __builtin_cpu_supports("avx512vnni");
  constexpr unsigned kAvxVnniBit = 1U << 4;
  std::array<unsigned, 4> extended{};
  __get_cpuid_count(7, 1, extended.data(), &extended[1], &extended[2], &extended[3]);
  return (avx2 ? kAvx2 : 0U) | ((extended[0] & kAvxVnniBit) != 0 ? kAvxVnni : 0U) |
         (avx512 ? kAvx512 : 0U) | (vnni ? kAvx512Vnni : 0U);
}

std::string processor_name() {
  std::array<unsigned, 13> words{};  // 48 characters and a terminator
  for (size_t part = 0; part < 3; ++part) {
    unsigned* to = &words[4 * part];
    __get_cpuid(0x80000002 + part, to, to + 1, to + 2, to + 3);
  }
  std::string name(reinterpret_cast<const char*>(words.data()));
  name.erase(name.find_last_not_of(' ') + 1);
  name.erase(0, name.find_first_not_of(' '));
  return name.empty() ? "x86-64" : name;
}

#elif defined(__APPLE__)

unsigned processor_features() {
  const auto has = [](const char* name) {
    int value = 0;
    size_t bytes = sizeof value;
    return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 && value != 0;
  };
  return (has("hw.optional.arm.FEAT_DotProd") ? kDotProd : 0U) |
         (has("hw.optional.arm.FEAT_I8MM") ? kI8mm : 0U);
}

std::string processor_name() {
  std::array<char, 128> name{};
  size_t bytes = name.size() - 1;
  const bool known = sysctlbyname("machdep.cpu.brand_string", name.data(), &bytes, nullptr, 0) == 0;
  return known ? name.data() : "Apple silicon";
}

#else

unsigned processor_features() {
#if defined(__aarch64__) && defined(__linux__)
  return ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? kDotProd : 0U) |
         ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0 ? kI8mm : 0U);
#else
  return 0;
#endif
}

std::string processor_name() { return "host processor"; }

#endif

}  // namespace kvattn::cpu
