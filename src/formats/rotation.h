// The turbo formats' rotation: R = diag(s2) * Hadamard * diag(s1) / sqrt(128), with fixed signs.
#pragma once

namespace kvattn {

inline constexpr int kRotationValues = 128;

enum class Direction { forward, inverse };

// Rotates kRotationValues values in place.
void rotate(float* values, Direction direction);

}  // namespace kvattn
