// Replaces the cuDNN functions that need a card with naive loops. Descriptors stay cuDNN's own,
// so the real library judges them, and the real header judges these signatures.
//
// Tests make it misbehave through the environment:
//   STAND_IN_FAILS            Create, WorkspaceSize, Find, Convolution or Fused: that call returns...
//   STAND_IN_STATUS           ...this status...
//   STAND_IN_ALGORITHM        ...for this algorithm only, if set
//   STAND_IN_REFUSES_DILATION
//   STAND_IN_REFUSES_NHWC
//   STAND_IN_IS_WRONG         every result is 10% too large
//   STAND_IN_WINOGRAD_ERROR   what Winograd's algorithms add, as a share of the largest value
//   STAND_IN_SEARCHES_TF32    a search reports the default math type, whatever was asked for
#include <cudnn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace {
int the_handle;
const size_t WORKSPACE_STEP = 4096;  // algorithm n needs n steps, and higher ones are "faster"
const int UNSUPPORTED = 3;
const size_t MOST_REMEMBERED_BYTES = 64 << 20;
cudaStream_t the_stream;
// The card runs a job at once, or else each time that it replays the graph which captured it.
typedef std::function<void()> Job;
void (*submit)(cudaStream_t, int output, int algorithm, Job*, const void* const* addresses, int count);

// What cudnnConvolutionBiasActivationForward adds. Any may be absent.
struct Epilogue {
  const void *bias, *z;
  bool rectifies;
};

cudnnStatus_t fault(const char* call, int algorithm = -1) {
  const char *failing = getenv("STAND_IN_FAILS"), *only = getenv("STAND_IN_ALGORITHM");
  if (!failing || strcmp(failing, call) || (only && atoi(only) != algorithm)) return CUDNN_STATUS_SUCCESS;
  return (cudnnStatus_t)atoi(getenv("STAND_IN_STATUS"));
}

bool is_winograd(int output, int algorithm) {
  if (output == 2)
    return algorithm == CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD || algorithm == CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED;
  if (output == 1)
    return algorithm == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD || algorithm == CUDNN_CONVOLUTION_BWD_FILTER_ALGO_WINOGRAD_NONFUSED;
  return algorithm == CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD || algorithm == CUDNN_CONVOLUTION_BWD_DATA_ALGO_WINOGRAD_NONFUSED;
}

struct Problem {
  int n, c, h, w, k, group_c, r, s, pad_h, pad_w, down, across, gap_h, gap_w, groups, p, q;
  cudnnDataType_t type, y_type;
  cudnnMathType_t math;
  int channels_last;  // not a bool, since padding would spoil `remembered`'s key
  int x_step[4], w_step[4], y_step[4];  // the strides of each array's four axes
};

bool describe(cudnnHandle_t handle, cudnnTensorDescriptor_t x, cudnnFilterDescriptor_t w,
              cudnnConvolutionDescriptor_t window, cudnnTensorDescriptor_t y, Problem& g) {
  cudnnDataType_t w_type, &y_type = g.y_type, computed;
  cudnnTensorFormat_t format;
  cudnnConvolutionMode_t mode;
  int n, k, y_n, y_k, y_p, y_q, *xs = g.x_step, *ws = g.w_step, *ys = g.y_step;
  bool valid = handle == (cudnnHandle_t)&the_handle &&
         !cudnnGetTensor4dDescriptor(x, &g.type, &g.n, &g.c, &g.h, &g.w, xs, xs + 1, xs + 2, xs + 3) &&
         !cudnnGetTensor4dDescriptor(y, &y_type, &y_n, &y_k, &y_p, &y_q, ys, ys + 1, ys + 2, ys + 3) &&
         !cudnnGetFilter4dDescriptor(w, &w_type, &format, &g.k, &g.group_c, &g.r, &g.s) &&
         !cudnnGetConvolution2dDescriptor(window, &g.pad_h, &g.pad_w, &g.down, &g.across, &g.gap_h, &g.gap_w, &mode, &computed) &&
         !cudnnGetConvolutionGroupCount(window, &g.groups) && !cudnnGetConvolutionMathType(window, &g.math) &&
         !cudnnGetConvolution2dForwardOutputDim(window, x, w, &n, &k, &g.p, &g.q) &&
         mode == CUDNN_CROSS_CORRELATION &&
         w_type == g.type && y_n == n && y_k == k && y_p == g.p && y_q == g.q;
  if (!valid) return false;
  if (g.type == CUDNN_DATA_INT8) {  // of its two configurations, the one that gives floats
    valid = y_type == CUDNN_DATA_FLOAT && computed == CUDNN_DATA_INT32;
  } else {
    valid = y_type == g.type && computed == (g.type == CUDNN_DATA_DOUBLE ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT);
  }
  if (!valid) return false;
  g.channels_last = format == CUDNN_TENSOR_NHWC;  // filters are then KRSC, and otherwise KCRS
  ws[0] = g.group_c * g.r * g.s;
  ws[1] = g.channels_last ? 1 : g.r * g.s;
  ws[3] = g.channels_last ? g.group_c : 1;
  ws[2] = g.s * ws[3];
  // Images and filters must lie alike.
  return g.channels_last ? xs[1] == 1 && ys[1] == 1 : xs[1] == g.h * g.w && ys[1] == g.p * g.q;
}

int place(const int (&step)[4], int a, int b, int c, int d) {
  return a * step[0] + b * step[1] + c * step[2] + d * step[3];
}

std::vector<double> load(const Problem& g, const void* from, size_t count) {
  std::vector<double> values(count);
  for (size_t i = 0; i < count; i++) {
    if (g.type == CUDNN_DATA_DOUBLE) values[i] = ((const double*)from)[i];
    if (g.type == CUDNN_DATA_INT8) values[i] = ((const signed char*)from)[i];
    if (g.type == CUDNN_DATA_HALF) values[i] = ((const _Float16*)from)[i];
    if (g.type == CUDNN_DATA_FLOAT) {
      union { float number; unsigned bits; } value = {((const float*)from)[i]};
      if (g.math != CUDNN_FMA_MATH) value.bits = (value.bits + 0x1000) & ~0x1fffu;  // TF32
      values[i] = value.number;
    }
  }
  return values;
}

double scalar(const Problem& g, const void* from) {
  return g.type == CUDNN_DATA_DOUBLE ? *(const double*)from : *(const float*)from;
}

// Where the sources on int8 differ, this is the strictest reading.
bool takes_in_int8(const Problem& g, int output, int algorithm) {
  return output == 2 && algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM && g.channels_last &&
         g.group_c % 4 == 0 && g.k / g.groups % 4 == 0 && g.gap_h * g.gap_w == 1;
}

cudnnStatus_t workspace_for(const Problem& g, int output, int algorithm, size_t* size) {
  *size = algorithm * WORKSPACE_STEP;
  if (cudnnStatus_t status = fault("WorkspaceSize", algorithm)) return status;
  bool refused = getenv("STAND_IN_REFUSES_DILATION") && g.gap_h * g.gap_w > 1;
  refused |= g.channels_last && g.type == CUDNN_DATA_DOUBLE;  // documented for half and float only
  refused |= g.channels_last && getenv("STAND_IN_REFUSES_NHWC");
  refused |= g.type == CUDNN_DATA_INT8 && !takes_in_int8(g, output, algorithm);
  return refused || algorithm == UNSUPPORTED ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

size_t count_of(const Problem& g, int array) {
  size_t counts[] = {(size_t)g.n * g.c * g.h * g.w, (size_t)g.k * g.group_c * g.r * g.s, (size_t)g.n * g.k * g.p * g.q};
  return counts[array];
}

// `arrays` are x, w and y or their gradients; the one at `output` is computed from the others.
std::vector<double> product(const Problem& g, const void* const* arrays, int output) {
  std::vector<double> v[3];
  for (int i = 0; i < 3; i++) v[i] = i == output ? std::vector<double>(count_of(g, i)) : load(g, arrays[i], count_of(g, i));
  int first = (output + 1) % 3, second = (output + 2) % 3;
  for (int n = 0; n < g.n; n++) for (int k = 0; k < g.k; k++) for (int c = 0; c < g.group_c; c++)
    for (int r = 0; r < g.r; r++) for (int s = 0; s < g.s; s++) {
      // Along a row of outputs, each array's place moves by a fixed step.
      int channel = k / (g.k / g.groups) * g.group_c + c, left = s * g.gap_w - g.pad_w;
      int step[] = {g.across * g.x_step[3], 0, g.y_step[3]}, q = 0, stop = g.q;
      while (q < stop && left + q * g.across < 0) q++;
      while (q < stop && left + (stop - 1) * g.across >= g.w) stop--;
      for (int p = 0; p < g.p; p++) {
        int row = p * g.down - g.pad_h + r * g.gap_h;
        if (row < 0 || row >= g.h) continue;
        int at[] = {place(g.x_step, n, channel, row, left), place(g.w_step, k, c, r, s), place(g.y_step, n, k, p, 0)};
        for (int i = q; i < stop; i++)
          v[output][at[output] + i * step[output]] += v[first][at[first] + i * step[first]] * v[second][at[second] + i * step[second]];
      }
    }
  return std::move(v[output]);
}

// Searches and timed passes ask for the same product of the same bytes again and again.
std::vector<double> remembered(const Problem& g, const void* const* arrays, int output) {
  static std::unordered_map<std::string, std::vector<double>> products;
  static size_t bytes;
  size_t item = g.type == CUDNN_DATA_DOUBLE ? 8 : g.type == CUDNN_DATA_FLOAT ? 4 : g.type == CUDNN_DATA_HALF ? 2 : 1;
  std::string key = char(output) + std::string((const char*)&g, sizeof g);
  for (int i = 0; i < 3; i++)
    if (i != output) key.append((const char*)arrays[i], item * count_of(g, i));
  if (bytes > MOST_REMEMBERED_BYTES) products.clear(), bytes = 0;
  auto [found, is_new] = products.try_emplace(std::move(key));
  if (is_new) {
    found->second = product(g, arrays, output);
    bytes += found->first.size() + sizeof(double) * found->second.size();
  }
  return found->second;
}

void compute(const Problem& g, int algorithm, double alpha, const void* const* arrays, int output, Epilogue after) {
  std::vector<double> values = remembered(g, arrays, output);
  if (const char* share = getenv("STAND_IN_WINOGRAD_ERROR"); share && is_winograd(output, algorithm)) {
    double largest = 0;
    for (double value : values) largest = fmax(largest, fabs(value));
    for (size_t i = 0; i < values.size(); i++) values[i] += (i % 2 ? 1 : -1) * atof(share) * largest;
  }
  if (getenv("STAND_IN_IS_WRONG")) alpha *= 1.1;
  for (double& value : values) value *= alpha;
  if (after.bias) {
    Problem exact = g;
    exact.math = CUDNN_FMA_MATH;
    std::vector<double> bias = load(exact, after.bias, g.k), z = load(exact, after.z, after.z ? values.size() : 0);
    for (size_t i = 0; i < values.size(); i++) {
      values[i] += bias[i / g.y_step[1] % g.k] + (after.z ? z[i] : 0);
      if (after.rectifies) values[i] = fmax(values[i], 0);
    }
  }
  for (size_t i = 0; i < values.size(); i++) {
    if (g.type == CUDNN_DATA_DOUBLE) ((double*)arrays[output])[i] = values[i];
    if (g.y_type == CUDNN_DATA_FLOAT) ((float*)arrays[output])[i] = values[i];
    if (g.type == CUDNN_DATA_HALF) ((_Float16*)arrays[output])[i] = values[i];
  }
}

cudnnStatus_t convolve(const Problem& g, int algorithm, const void* workspace, size_t size, const void* alpha,
                       const void* const (&arrays)[3], int output, Epilogue after = {}) {
  size_t needed;
  if (workspace_for(g, output, algorithm, &needed) || size < needed) return CUDNN_STATUS_BAD_PARAM;
  for (const void* array : arrays)
    if (g.type == CUDNN_DATA_INT8 && (size_t)array % 16) return CUDNN_STATUS_BAD_PARAM;
  if (cudnnStatus_t status = fault("Convolution", algorithm)) return status;
  const void* all[] = {arrays[0], arrays[1], arrays[2], after.bias, after.z, workspace};
  double gain = scalar(g, alpha);
  submit(the_stream, output, algorithm, new Job([=] { compute(g, algorithm, gain, all, output, after); }), all, 6);
  return CUDNN_STATUS_SUCCESS;
}

// Failures come first, to tempt a careless caller.
template <class Result>
cudnnStatus_t search(const Problem& g, int output, int algorithms, int most, int* found, Result* results, size_t workspace) {
  if (cudnnStatus_t status = fault("Find")) return status;
  for (*found = 0; *found < algorithms && *found < most; ++*found) {
    Result& result = results[*found] = Result();
    result.algo = (decltype(result.algo))(algorithms - 1 - *found);
    result.status = workspace_for(g, output, result.algo, &result.memory);
    if (result.memory > workspace) result.status = CUDNN_STATUS_NOT_SUPPORTED;
    result.time = 1 + *found;
    result.mathType = getenv("STAND_IN_SEARCHES_TF32") ? CUDNN_DEFAULT_MATH : g.math;
  }
  return CUDNN_STATUS_SUCCESS;
}
}  // namespace

extern "C" void send_jobs_to(decltype(submit) card) { submit = card; }
extern "C" void run_job(Job* job) { (*job)(); }
extern "C" void drop_job(Job* job) { delete job; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = (cudnnHandle_t)&the_handle;
  return fault("Create");
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  the_stream = stream;
  return handle == (cudnnHandle_t)&the_handle ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

typedef cudnnTensorDescriptor_t x_t, y_t;
typedef cudnnFilterDescriptor_t w_t;
#define DESCRIBE Problem g; if (!describe(handle, x, w, window, y, g)) return CUDNN_STATUS_BAD_PARAM
#define DIRECTION(Name, Short, COUNT, a, b, out, output)                                          \
  cudnnStatus_t cudnnGetConvolution##Name##WorkspaceSize(                                         \
      cudnnHandle_t handle, a##_t a, b##_t b, cudnnConvolutionDescriptor_t window, out##_t out,   \
      cudnnConvolution##Short##Algo_t algorithm, size_t* size) {                                  \
    DESCRIBE;                                                                                     \
    return workspace_for(g, output, algorithm, size);                                             \
  }                                                                                               \
  cudnnStatus_t cudnnFindConvolution##Name##AlgorithmEx(                                          \
      cudnnHandle_t handle, a##_t a, const void*, b##_t b, const void*,                           \
      cudnnConvolutionDescriptor_t window, out##_t out, void*, int most, int* found,              \
      cudnnConvolution##Short##AlgoPerf_t* results, void*, size_t workspace) {                    \
    DESCRIBE;                                                                                     \
    return search(g, output, COUNT, most, found, results, workspace);                             \
  }                                                                                               \
  cudnnStatus_t cudnnConvolution##Name(                                                           \
      cudnnHandle_t handle, const void* alpha, a##_t a, const void* a##_data, b##_t b,            \
      const void* b##_data, cudnnConvolutionDescriptor_t window,                                  \
      cudnnConvolution##Short##Algo_t algorithm, void* space, size_t size, const void* beta,      \
      out##_t out, void* out##_data) {                                                            \
    DESCRIBE;                                                                                     \
    if (scalar(g, beta) != 0) return CUDNN_STATUS_BAD_PARAM;                                      \
    return convolve(g, algorithm, space, size, alpha, {x_data, w_data, y_data}, output);          \
  }

DIRECTION(Forward, Fwd, CUDNN_CONVOLUTION_FWD_ALGO_COUNT, x, w, y, 2)
DIRECTION(BackwardData, BwdData, CUDNN_CONVOLUTION_BWD_DATA_ALGO_COUNT, w, y, x, 0)
DIRECTION(BackwardFilter, BwdFilter, CUDNN_CONVOLUTION_BWD_FILTER_ALGO_COUNT, x, y, w, 1)

cudnnStatus_t cudnnConvolutionBiasActivationForward(
    cudnnHandle_t handle, const void* alpha, x_t x, const void* x_data, w_t w, const void* w_data,
    cudnnConvolutionDescriptor_t window, cudnnConvolutionFwdAlgo_t algorithm, void* space, size_t size,
    const void* z_gain, y_t z, const void* z_data, y_t bias, const void* bias_data,
    cudnnActivationDescriptor_t activation, y_t y, void* y_data) {
  DESCRIBE;
  if (cudnnStatus_t status = fault("Fused", algorithm)) return status;
  cudnnActivationMode_t mode;
  cudnnNanPropagation_t nans;
  cudnnDataType_t type;
  double ceiling, gain = scalar(g, z_gain);
  int n, k, p, q, steps[4];
  if (cudnnGetActivationDescriptor(activation, &mode, &nans, &ceiling) ||
      cudnnGetTensor4dDescriptor(bias, &type, &n, &k, &p, &q, steps, steps + 1, steps + 2, steps + 3) ||
      !bias_data || !z_data || x_data == z_data || x_data == y_data || (gain != 0 && gain != 1))
    return CUDNN_STATUS_BAD_PARAM;
  bool rectifies = mode == CUDNN_ACTIVATION_RELU;
  bool is_identity = mode == CUDNN_ACTIVATION_IDENTITY && algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
  if (!(rectifies || is_identity) || nans != CUDNN_NOT_PROPAGATE_NAN || z != y || type != g.y_type ||
      n * p * q != 1 || k != g.k || steps[1] != 1)
    return CUDNN_STATUS_NOT_SUPPORTED;
  return convolve(g, algorithm, space, size, alpha, {x_data, w_data, y_data}, 2, {bias_data, gain ? z_data : nullptr, rectifies});
}
