// The kernels are Metal Shading Language 3.0: C++14 without lambdas, inheritance or the standard
// library. They must be built without fast math, since they count on infinity and NaN.
#include <metal_stdlib>

using namespace metal;

// Encoders must round once per written operation, and kernels fuse only where they say so.
#pragma STDC FP_CONTRACT OFF

// What a stand-in for <metal_stdlib> cannot imitate, or has to see, it defines for itself.
#ifndef KVATTN_STAND_IN
#define KVATTN_CONSTANT(name, index) constant int name [[function_constant(index)]]
#define KVATTN_GROUP_MEMORY [[threadgroup(0)]]
#define KVATTN_UNROLL _Pragma("clang loop unroll(full)")
#define KVATTN_READS(Type, from)
#define KVATTN_WRITES(Type, to)
#endif
