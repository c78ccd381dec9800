// NVIDIA's libraries, bound at run time and never unloaded.
#pragma once

#include <functional>
#include <string>

#include "cuda/api.h"

#define CONVTUNE_MEMBER(name, result, parameters) result(*name) parameters = nullptr;

namespace convtune {

struct Driver {
  explicit Driver(const std::string& path);
  // Throws OutOfMemory or DeviceError.
  void check(int status, const char* doing) const;
  CONVTUNE_DRIVER_CALLS(CONVTUNE_MEMBER)
};

struct Cudnn {
  // cuBLASLt is loaded first, because some versions of cuDNN end the process without it.
  Cudnn(const std::string& path, const std::string& cublas_path);
  // Throws OutOfMemory, LibraryError or EngineError.
  void check(int status, const char* doing) const;
  CONVTUNE_CUDNN_CALLS(CONVTUNE_MEMBER)
  size_t version = 0, cuda_version = 0, cublas_version = 0;
  // Set where there is a GPU.
  std::function<bool()> is_memory_short;
};

struct Nvrtc {
  explicit Nvrtc(const std::string& path);
  void check(int status, const char* doing) const;
  CONVTUNE_NVRTC_CALLS(CONVTUNE_MEMBER)
};

}  // namespace convtune

#undef CONVTUNE_MEMBER
