// What the plug-in says. Each distinct line is said once, and a repeat allocates nothing.
#pragma once

#include <string_view>

#include "progress.h"

namespace kvattn::ggml {

// To standard error.
void say_once(std::string_view line) noexcept;
// To `kvattn run`, if that started the host.
void report_progress(std::string_view line) noexcept;
// To both.
void report_declined(const char* what, const char* why) noexcept;

}  // namespace kvattn::ggml
