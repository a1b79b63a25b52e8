"""What can be checked of the Metal kernels without Apple's compiler. Each rule is from the Metal
Shading Language Specification, sections 1.5.4, 2.1 and 4."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("KVATTN_BUILD_DIR", "build"))
STAND_IN = Path(__file__).parents[1] / "emulator" / "metal"
# Metal 3.0 is C++14, and the stand-in has the only header.
CLANG = ("clang++-19", "-xc++", "-std=c++14", "-pedantic-errors", "-nostdinc", "-fsyntax-only")
OPTIONS = ("-DKVATTN_STRICT", f"-I{STAND_IN}", "-Wall", "-Werror", "-Wno-unknown-attributes")

MISSING_FEATURES = {
    "LambdaExpr": "a lambda",
    "CXXNewExpr": "new",
    "CXXDeleteExpr": "delete",
    "CXXDynamicCastExpr": "dynamic_cast",
    "CXXTypeidExpr": "typeid",
    "CXXNoexceptExpr": "noexcept",
    "CXXThrowExpr": "an exception",
    "CXXTryStmt": "an exception",
    "GotoStmt": "goto",
}
# clang-format joins * and & to a type, and keeps them apart from an operand.
DECLARATOR = re.compile(r"((?:\w+ )*)[\w:]+(?:<[^<>;]*>)?[*&]+[ >)]")


def faults_in_tree(node, in_function=False):
    kind = node.get("kind")
    declared = node.get("type", {})
    type_name = declared.get("desugaredQualType", declared.get("qualType", ""))
    if kind in MISSING_FEATURES:
        yield MISSING_FEATURES[kind]
    if node.get("bases"):
        yield "a derived class"
    if node.get("virtual"):
        yield "a virtual function"
    if match := re.search(r"\b(double|long long)\b", type_name):
        yield match[1]
    lasts = kind == "VarDecl" and (not in_function or node.get("storageClass") == "static")
    if lasts and "address_space(2)" not in type_name:
        yield "a lasting variable outside the constant address space"
    for child in node.get("inner", ()):
        yield from faults_in_tree(child, in_function or kind in {"FunctionDecl", "CXXMethodDecl"})


def faults_in(source):
    code = re.sub(r"//.*", "", source)
    faults = {
        f"no address space in {match[0].strip()}"
        for match in DECLARATOR.finditer(code)
        if not {"device", "constant", "thread", "threadgroup"} & set(match[1].split())
    }
    # So that the tree can leave out the stand-in, which is plain C++.
    head, include, rest = source.partition("#include <metal_stdlib>")
    result = subprocess.run(
        [*CLANG, *OPTIONS, "-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=shader", "-"],
        input=f"{head}{include}\nnamespace shader {{{rest}\n}}\n",
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        return {*faults, result.stderr}
    return {*faults, *faults_in_tree(json.loads(result.stdout))}


def test_the_kernels_keep_to_the_language():
    source = (BUILD / "src/backends/metal/built/kvattn.metal").read_text()
    assert source.count("kernel void") == 5
    assert faults_in(source) == set()


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("void f(const float* p) {}", "no address space in const float*"),
        ("void f(thread int& a, vec<int, 2>& b) {}", "no address space in vec<int, 2>&"),
        ("uint f(device int* p) { return *reinterpret_cast<uint*>(p); }", "no address space"),
        ("void f(device float* p); void g(threadgroup float* p) { f(p); }", "no matching"),
        ("void f(constant int& p) { p = 1; }", "cannot assign"),
        ("float f(float x) { return x * 0.5; }", "double"),
        ("long long f();", "long long"),
        ("int f() { return [] { return 1; }(); }", "a lambda"),
        ("struct A {}; struct B : A {};", "a derived class"),
        ("constexpr int kOne = 1; int f() { return kOne; }", "outside the constant address space"),
        ("int f() { static int n; return n; }", "outside the constant address space"),
        ("void f() { if constexpr (true) {} }", "C++17"),
        ("#include <array>", "'array' file not found"),
        ("float f(int x) { return fma(x, x, x); }", "ambiguous"),
        ("uint f(half x) { return as_type<uint>(x); }", "size"),
    ],
)
def test_what_apples_compiler_would_refuse_is_found(code, fault):
    found = faults_in(f"#include <metal_stdlib>\nusing namespace metal;\n{code}")
    assert fault in "\n".join(found)
