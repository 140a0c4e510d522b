// FlashInfer's own FA2 planner behind a C function, with a pretend GPU in place of the runtime.
#include <cuda_runtime.h>

#include <cstring>
#include <exception>

static int multiprocessors;

static cudaError_t get_device(int* device) {
  *device = 0;
  return cudaSuccess;
}

static cudaError_t get_attribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = multiprocessors; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 227 * 1024; break;
    default: return cudaErrorInvalidValue;
  }
  return cudaSuccess;
}

static cudaError_t copy_now(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, size);
  return cudaSuccess;
}

#define cudaGetDevice get_device
#define cudaDeviceGetAttribute get_attribute
#define cudaMemcpyAsync copy_now
#include <flashinfer/attention/scheduler.cuh>

// Returns the length of `info`, or -1 if the planner refuses.
extern "C" int plan(int64_t* info, void* workspace, void* staging, int32_t* qo_indptr,
                    int32_t* kv_indptr, int64_t workspace_bytes, int64_t float_bytes, int64_t sms,
                    int64_t total_num_rows, int64_t batch, int64_t qo_heads, int64_t kv_heads,
                    int64_t head_dim, int64_t page_size, int64_t graph, int64_t window_left,
                    int64_t no_split, int64_t uniform_q_len, int64_t fixed_uniform_q_len) {
  multiprocessors = sms;
  flashinfer::PrefillPlanInfo planned;
  try {
    // The float workspace is measured and never touched, so any aligned address serves.
    cudaError_t status = flashinfer::PrefillPlan<int32_t>(
        workspace, float_bytes, workspace, staging, workspace_bytes, planned, qo_indptr, kv_indptr,
        total_num_rows, batch, qo_heads, kv_heads, head_dim, head_dim, page_size, graph, 2,
        window_left, -1, no_split, 0, uniform_q_len,
#if HAS_FIXED_UNIFORM_Q_LEN
        fixed_uniform_q_len,
#endif
        nullptr);
    if (status != cudaSuccess) return -1;
  } catch (const std::exception&) {
    return -1;
  }
  auto values = planned.ToVector();
  std::copy(values.begin(), values.end(), info);
  return values.size();
}
