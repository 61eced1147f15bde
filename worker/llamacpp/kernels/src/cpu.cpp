// Which build of the kernels this CPU can run. `build.py` has the flags that each is compiled with.
#include <string_view>

extern "C" __attribute__((visibility("default"))) bool tokenyard_cpu_runs(
    [[maybe_unused]] const char* instruction_set) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  return std::string_view(instruction_set) == "avx512" ? avx512 : avx2;
#else
  return false;
#endif
}
