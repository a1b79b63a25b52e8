#include <gmock/gmock.h>

#include "runner.h"

int main(int argc, char** argv) {
  ::testing::InitGoogleMock(&argc, argv);
  return kvattn::testing::run_tests(argc, argv);
}
