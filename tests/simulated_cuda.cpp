// Stands in for the CUDA driver, NVRTC, cuBLASLt and NCCL, so that the CUDA backend runs where there is no GPU.
//
// It is compiled against NVIDIA's headers. "NVRTC" hands the generated source to g++, simulated_device.cpp runs it, and
// a stream does nothing until it is waited for. It shows that calls are well formed and in order, not that a GPU
// or the real libraries accept them.
//
// SIM_CAPABILITY, SIM_DRIVER, SIM_MEMORY_MB and SIM_FREE_MB describe the card.
// SIM_FAULT is a kernel whose launch fails,
// `products` for wrong products, `algorithms` for a cuBLASLt that has none, or `init` for a driver that finds no card.
// NCCL reports a network error to rank 1 once the file `cut` is in the working directory.
// SIM_CACHE is a folder for compiled kernels, within the one that holds this library. It has simulated_device.h.
#include <cublasLt.h>
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <nccl.h>
#include <nvrtc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#define EXPECT(condition) \
    if (!(condition)) fprintf(stderr, "simulated CUDA: %s: expected %s\n", __func__, #condition), abort()

static std::string setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

// The driver.

struct CUgraph_st { std::vector<std::function<void()>> work; };
struct CUstream_st { std::deque<std::function<void()>> queue; size_t given = 0; CUgraph capture = nullptr; };
struct CUevent_st { CUstream stream = nullptr; size_t after = 0; };
struct CUfunc_st { void (*run)(unsigned, unsigned, unsigned, const CUdeviceptr*); int arguments; std::string name; int shared_limit = 48 << 10; };

static thread_local bool has_context;
static std::deque<CUstream_st> streams;
static size_t used;
static std::map<CUdeviceptr, size_t> allocations, pinned;

static size_t capacity(const char* which = "SIM_FREE_MB") { return std::stoul(setting(which, "4096")) << 20; }

static bool within(const std::map<CUdeviceptr, size_t>& blocks, CUdeviceptr start, size_t bytes) {
    auto after = blocks.upper_bound(start);
    return after != blocks.begin() && (--after, start + bytes <= after->first + after->second);
}

static CUresult enqueue(CUstream stream, std::function<void()> work) {
    EXPECT(has_context && stream);
    if (stream->capture) stream->capture->work.push_back(work);
    else stream->queue.push_back(work), stream->given++;
    return CUDA_SUCCESS;
}

static CUresult finish(CUevent_st event) {
    EXPECT(has_context);
    while (event.stream && event.stream->given - event.stream->queue.size() < event.after) {
        auto work = event.stream->queue.front();
        event.stream->queue.pop_front();
        work();
    }
    return CUDA_SUCCESS;
}

template <class T, class V> static CUresult give(T* to, V value) { return *to = (T)value, CUDA_SUCCESS; }

CUresult cuInit(unsigned) { return setting("SIM_FAULT", "") == "init" ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, std::stoi(setting("SIM_DRIVER", "13000"))); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return strncpy(name, "Simulated GPU", size), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, capacity("SIM_MEMORY_MB")); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return give(free, capacity() - used), give(total, capacity()); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &streams); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&has_context, context != nullptr); }
CUresult cuDeviceGetCount(int* count) { return give(count, 2); }
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) { return give(least, 0), give(greatest, -5); }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, &streams.emplace_back()); }
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
CUresult cuStreamSynchronize(CUstream stream) { return stream->capture ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : finish({stream, stream->given}); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) { return enqueue(stream, [then = *event] { finish(then); }); }
CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, new CUevent_st); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return *event = {stream, stream->given}, CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent event) { return finish(*event); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) { return give(&stream->capture, new CUgraph_st); }
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) { return give(graph, stream->capture), give(&stream->capture, (CUgraph)0); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) { return give(ready, new CUgraph_st(*graph)); }
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec ready) { return cuGraphDestroy((CUgraph)ready); }

CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
    return enqueue(stream, [all = ((CUgraph)ready)->work] { for (auto& work : all) work(); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    // The least that a GPU of sm_80 or later allows.
    EXPECT(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 99 << 10);
    return give(&function->shared_limit, value);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    int capability = std::stoi(setting("SIM_CAPABILITY", "90"));
    return give(value, attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    EXPECT(has_context && bytes > 0);
    if (used + bytes > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (CUdeviceptr)memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes);
    used += allocations[*address] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    EXPECT(has_context && streams[0].queue.empty());
    used -= allocations.at(address);
    allocations.erase(address);
    return free((void*)address), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
    pinned[(CUdeviceptr)(*memory = malloc(bytes))] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    EXPECT(within(allocations, to, bytes));
    return enqueue(stream, [=] { memset((void*)to, value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    EXPECT(within(allocations, to, bytes) && within(pinned, (CUdeviceptr)from, bytes));
    return enqueue(stream, [=] { memcpy((void*)to, from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    EXPECT(within(allocations, from, bytes));
    return enqueue(stream, [=] { memcpy(to, (void*)from, bytes); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* path) {
    return give(module, dlopen((const char*)path, RTLD_NOW)), *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    if (!dlsym(module, name)) return CUDA_ERROR_NOT_FOUND;
    auto run = (decltype(CUfunc_st::run))dlsym(module, "run");
    return give(function, new CUfunc_st{run, *(int*)dlsym(module, "arguments"), name});
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters, void**) {
    EXPECT(blocks > 0 && threads % 32 == 0 && grid_y * grid_z * block_y * block_z == 1 && shared_bytes <= function->shared_limit);
    if (function->name == setting("SIM_FAULT", "")) return CUDA_ERROR_LAUNCH_FAILED;
    std::vector<CUdeviceptr> addresses;
    for (int i = 0; i < function->arguments; i++) addresses.push_back(*(CUdeviceptr*)parameters[i]);
    return enqueue(stream, [=] { function->run(blocks, threads, shared_bytes, addresses.data()); });
}

// NVRTC. A "cubin" is the path of a shared library.

static const char* RUNNER = R"(
extern "C" { int arguments = count(KERNEL); }
extern "C" void run(unsigned blocks, unsigned threads, unsigned shared_bytes, const unsigned long long* addresses) {
    static const unsigned long long* given;
    given = addresses;
    run_grid([] { call(KERNEL, given); }, MEETS, blocks, threads, shared_bytes);
}
)";

// `asm("text" : "=r"(a) : "f"(b));` becomes `ptx("text", (a), (b));`.
static std::string without_assembly(const std::string& line) {
    if (line.rfind("asm", 0) != 0) return line;
    std::istringstream pieces(line.substr(line.find('"') + 1, line.size() - line.find('"') - 3));
    std::string call, piece;
    getline(pieces, piece, '"'), call = "ptx(\"" + piece + "\"";
    while (getline(pieces, piece, '"'))
        if (piece[0] == '(') call += ", " + piece.substr(0, piece.rfind(')') + 1);
    return call + ");";
}

struct _nvrtcProgram { std::string source, library; };

static nvrtcResult size_of(const std::string& text, size_t* size) { return *size = text.size() + 1, NVRTC_SUCCESS; }
static nvrtcResult copy(const std::string& text, char* to) { return strcpy(to, text.c_str()), NVRTC_SUCCESS; }

nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) { return size_of("", size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* to) { return copy("", to); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t* size) { return size_of("", size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char* to) { return copy("", to); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return size_of(program->library, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* to) { return copy(program->library, to); }
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int, const char* const*,
                               const char* const*) {
    std::istringstream lines(strchr(source, '\n'));
    std::string body = "#include \"simulated_device.h\"\n", line;
    while (getline(lines, line)) body += without_assembly(line) + "\n";
    size_t name = body.find("nwm_");
    body += "#define KERNEL " + body.substr(name, body.find(' ', name) - name) + "\n#define MEETS ";
    *program = new _nvrtcProgram{body + (body.find("sync") == std::string::npos ? "0" : "1") + RUNNER};
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    auto capability = setting("SIM_CAPABILITY", "90");
    EXPECT(count > 0 && options[0] == "--gpu-architecture=sm_" + capability + (capability == "90" ? "a" : ""));
    static std::atomic<int> builds;
    auto& library = program->library = setting("SIM_CACHE", ".") + "/" + std::to_string(std::hash<std::string>()(program->source));
    if (access(library.c_str(), F_OK) == 0) return NVRTC_SUCCESS;
    // A misaligned access faults, as it does on a GPU.
    auto partial = library + "." + std::to_string(getpid()) + "." + std::to_string(builds++);
    auto command = "g++ -x c++ - -O1 -w -pipe -shared -nostdlib -fPIC -fno-strict-aliasing -fno-gnu-unique -fsanitize=alignment "
                   "-fsanitize-undefined-trap-on-error -o '" + partial + "' -I \"$SIM_CACHE\" -L \"$SIM_CACHE/..\" -l:libcuda.so.1";
    FILE* compiler = popen(command.c_str(), "w");
    fputs(program->source.c_str(), compiler);
    return pclose(compiler) == 0 && rename(partial.c_str(), library.c_str()) == 0 ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

// cuBLASLt. Every object is a table of attributes, each of which must be given with its documented size.

struct Table {
    std::map<int, long long> values;
    long long get(int attribute, long long otherwise = 0) const { return values.count(attribute) ? values.at(attribute) : otherwise; }
};

template <class T> static cublasStatus_t create(T* object, Table table = {}) { return *object = (T) new Table(table), CUBLAS_STATUS_SUCCESS; }

static cublasStatus_t set(void* object, int attribute, const void* value, size_t size, bool is_long) {
    if (size != (is_long ? 8 : 4)) return CUBLAS_STATUS_INVALID_VALUE;
    ((Table*)object)->values[attribute] = is_long ? *(long long*)value : *(int*)value;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) { return create(wishes); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) { return delete (Table*)wishes, CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t sums, cudaDataType_t scales) {
    EXPECT(sums == CUBLAS_COMPUTE_32F && scales == CUDA_R_32F);
    return create(operation);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows, uint64_t cols, int64_t leading) {
    EXPECT(leading >= (int64_t)rows);
    return create(layout, {{{CUBLASLT_MATRIX_LAYOUT_TYPE, type}, {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                            {CUBLASLT_MATRIX_LAYOUT_COLS, cols}, {CUBLASLT_MATRIX_LAYOUT_LD, leading}}});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t object, cublasLtMatmulDescAttributes_t attribute, const void* value, size_t size) {
    return set(object, attribute, value, size, attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t object, cublasLtMatrixLayoutAttribute_t attribute, const void* value, size_t size) {
    return set(object, attribute, value, size, attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t object, cublasLtMatmulPreferenceAttributes_t attribute, const void* value, size_t size) {
    return set(object, attribute, value, size, attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
}

// The "algorithm" remembers the alignments that it was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t wishes, int, cublasLtMatmulHeuristicResult_t* best, int* found) {
    *best = {}, *found = setting("SIM_FAULT", "") != "algorithms";
    for (int i = 0; i < 4; i++) best->algo.data[i] = ((Table*)wishes)->get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, 256);
    return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
    char* start;
    long long size, rows, cols, down, across, batch, batch_stride;

    Matrix(const void* start, cublasLtMatrixLayout_t layout, bool transpose, size_t alignment) : start((char*)start) {
        auto& table = *(Table*)layout;
        size = table.get(CUBLASLT_MATRIX_LAYOUT_TYPE) == CUDA_R_16BF ? 2 : 4;
        rows = table.get(CUBLASLT_MATRIX_LAYOUT_ROWS), cols = table.get(CUBLASLT_MATRIX_LAYOUT_COLS);
        down = 1, across = table.get(CUBLASLT_MATRIX_LAYOUT_LD);
        batch = table.get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1), batch_stride = table.get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
        EXPECT(((size_t)start | across * size | batch_stride * size) % alignment == 0);
        EXPECT(within(allocations, (CUdeviceptr)start, at(batch - 1, rows - 1, cols - 1) + size - this->start));
        if (transpose) std::swap(rows, cols), std::swap(down, across);
    }

    char* at(long long n, long long i, long long j) const { return start + (n * batch_stride + i * down + j * across) * size; }
};

static float load(const char* from, int size) {
    unsigned bits = size == 2 ? *(unsigned short*)from << 16 : *(unsigned*)from;
    return (float&)bits;
}

static void store(char* to, int size, float value) {
    unsigned bits = (unsigned&)value;
    if (size == 2) *(unsigned short*)to = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    else *(unsigned*)to = bits;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha, const void* A, cublasLtMatrixLayout_t a_layout,
                              const void* B, cublasLtMatrixLayout_t b_layout, const void* beta, const void* C, cublasLtMatrixLayout_t c_layout, void* D,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes, cudaStream_t stream) {
    auto& table = *(Table*)operation;
    Matrix a(A, a_layout, table.get(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T, algorithm->data[0]);
    Matrix b(B, b_layout, table.get(CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T, algorithm->data[1]);
    Matrix c(C, c_layout, false, algorithm->data[2]), d(D, d_layout, false, algorithm->data[3]);
    bool biased = table.get(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
    auto bias = (char*)table.get(CUBLASLT_MATMUL_DESC_BIAS_POINTER);
    EXPECT(a.size == 2 && b.size == 2 && a.cols == b.rows && a.rows == d.rows && b.cols == d.cols && a.batch == d.batch && b.batch == d.batch);
    EXPECT(within(allocations, (CUdeviceptr)workspace, workspace_bytes) && (!biased || within(allocations, (CUdeviceptr)bias, d.rows * d.size)));
    float scale = *(float*)alpha * (setting("SIM_FAULT", "") == "products" ? 1.2f : 1.0f), kept = *(float*)beta;
    enqueue(stream, [=] {
        for (long long n = 0; n < d.batch; n++)
            for (long long j = 0; j < d.cols; j++)
                for (long long i = 0; i < d.rows; i++) {
                    float sum = 0;
                    for (long long k = 0; k < a.cols; k++) sum += load(a.at(n, i, k), 2) * load(b.at(n, k, j), 2);
                    sum = scale * sum + (kept ? kept * load(c.at(n, i, j), c.size) : 0);
                    store(d.at(n, i, j), d.size, sum + (biased ? load(bias + i * d.size, d.size) : 0));
                }
    });
    return CUBLAS_STATUS_SUCCESS;
}

// NCCL. The ranks meet in a file that all of them map, with a slot for each.

struct ncclComm {
    static const size_t SLOT = 1 << 18;
    struct Shared { std::atomic<int> arrivals; float slots[8][SLOT]; }* shared;
    int ranks, rank, meetings;

    void meet() {
        for (shared->arrivals++, meetings++; shared->arrivals < meetings * ranks;) usleep(50);
    }
};

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
    bool cut = comm->rank == 1 && access("cut", F_OK) == 0;
    return *state = cut ? ncclRemoteError : ncclSuccess, ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    return close(mkstemp(strcpy(id->internal, "/tmp/simulated-nccl-XXXXXX"))), ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
    int file = open(id.internal, O_RDWR);
    EXPECT(has_context && ftruncate(file, sizeof(ncclComm::Shared)) == 0);
    auto shared = (ncclComm::Shared*)mmap(nullptr, sizeof(ncclComm::Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    (*comm = new ncclComm{shared, ranks, rank, 0})->meet();
    return unlink(id.internal), ncclSuccess;
}

static ncclResult_t exchange(ncclComm_t comm, cudaStream_t stream, const void* from, size_t count, std::function<void()> take) {
    EXPECT(count <= ncclComm::SLOT && within(allocations, (CUdeviceptr)from, 4 * count));
    enqueue(stream, [=] { memcpy(comm->shared->slots[comm->rank], from, 4 * count), comm->meet(), take(), comm->meet(); });
    return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    EXPECT(type == ncclFloat32 && op == ncclSum && to == (float*)from + comm->rank * count);
    return exchange(comm, stream, from, count * comm->ranks, [=] {
        memset(to, 0, 4 * count);
        for (int rank = 0; rank < comm->ranks; rank++)
            for (size_t i = 0; i < count; i++) ((float*)to)[i] += comm->shared->slots[rank][comm->rank * count + i];
    });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    EXPECT(type == ncclFloat32 && from == (float*)to + comm->rank * count && within(allocations, (CUdeviceptr)to, 4 * count * comm->ranks));
    return exchange(comm, stream, from, count, [=] {
        for (int rank = 0; rank < comm->ranks; rank++) memcpy((float*)to + rank * count, comm->shared->slots[rank], 4 * count);
    });
}
