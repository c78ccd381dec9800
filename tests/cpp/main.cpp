#include <cstdio>
#include <cstring>

#include "harness.h"

int main(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const harness::Test& test : harness::tests) {
    if (argc > 1 && !std::strstr(test.name, argv[1])) continue;
    harness::note.clear();
    try {
      test.body();
      ++passed;
      continue;
    } catch (const harness::Failed& failure) {
      std::printf("FAILED %s\n  %s\n", test.name, failure.message.c_str());
    } catch (const std::exception& error) {
      std::printf("FAILED %s\n  it threw: %s\n  %s\n", test.name, error.what(),
                  harness::note.c_str());
    }
    ++failed;
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
