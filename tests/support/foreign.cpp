// Runs kernel calls that arrive on standard input, for builds that Python cannot load. See foreign.py.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "library.cpp"

static int64_t number() {
  int64_t value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

// Exactly as long as its contents, so that a sanitizer sees any overrun.
static std::vector<char> bytes() {
  std::vector<char> data(number());
  if (!data.empty() && std::fread(data.data(), data.size(), 1, stdin) != 1) std::exit(1);
  return data;
}

int main() {
  for (;; std::fflush(stdout)) {
    const std::vector<char> name = bytes();
    void* symbol = dlsym(RTLD_DEFAULT, std::string(name.begin(), name.end()).c_str());
    std::vector<char> arguments = bytes();
    if (arguments.empty()) {
      const int64_t constant = reinterpret_cast<int (*)()>(symbol)();
      std::fwrite(&constant, sizeof constant, 1, stdout);
      continue;
    }
    std::vector<std::vector<char>> buffers(number());
    for (auto& buffer : buffers) buffer = bytes();
    for (int64_t pointers = number(); pointers--;) {
      const int64_t field = number(), buffer = number(), offset = number();
      const char* address = buffers[buffer].data() + offset;
      std::memcpy(arguments.data() + field, &address, sizeof address);
    }
    reinterpret_cast<void (*)(const void*, int)>(symbol)(arguments.data(), 2);
    for (const auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
}
