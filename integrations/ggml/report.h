// What the plug-in says.
#pragma once

#include <string_view>

#include "progress.h"

namespace kvattn::ggml {

// To standard error.
void say(std::string_view line) noexcept;
// The functions below skip a line that they have had before, without allocating.
void say_once(std::string_view line) noexcept;
// For the explanation at the end; see progress.h.
void report_progress(std::string_view line) noexcept;
// Both of those: "declined <what>, which keeps ggml's own attention: <why>".
void report_declined(const char* what, const char* why) noexcept;

// If the host runs a model or is declined, and the plug-in is never used, this process will say why
// as it exits. That is already so in the one that `kvattn run` started.
void explain_at_exit() noexcept;

}  // namespace kvattn::ggml
