// The library's interface. `library.py` hands this file to cffi, so it holds declarations and no directives.
//
// Every kernel keeps one rule: a row's result depends on that row alone, and on its own past. It does not depend on
// the other rows, on how the work is cut, on the threads, or on the compiler. So each sum has a fixed order, each
// fused multiply-add is written out, and no function comes from the C library unless IEEE 754 fixes its result.
//
// Tensors are dense, except that a `stride` gives the distance between rows. A kernel that returns an int returns
// nonzero if it could not allocate memory.

enum Function { IDENTITY, SILU, GELU, SIGMOID, SOFTPLUS, TANH, EXP };
enum Combine { ALONE, TIMES, PLUS };

// A weight matrix as `packing.py` lays it out. A quantised weight is scale * code - offset.
typedef struct {
    const uint8_t *data;
    const float *bias;    // Padded to whole panels, or null.
    int64_t outputs;
    int64_t inputs;
    int64_t panel_bytes;
    int64_t low_bits;     // Of a code. With 16 or 32, a panel is [inputs][16] floats of that size.
    int64_t high_bits;    // Of a code, in a second plane.
    int64_t group;        // The inputs that share a scale.
    int64_t span;         // The inputs that share the 16-bit factor of their scales.
    int64_t span_bytes;
    int64_t zero;         // Without stored offsets, an offset is scale * zero.
    int64_t has_offsets;
    int64_t bfloat16;     // Whether its 16-bit floats are bfloat16, and not float16.
    int64_t has_table;    // Whether a stored code is an index into `table`.
    int64_t largest_code;
    uint8_t table[16];
    int64_t has_codebook; // Whether its type has one in a file. Only then do the next two count.
    int64_t high_run;     // The neighbouring inputs that share a high bit: 1 or 8.
    float unit;           // A further factor of every scale.
} Matrix;

// How a row's scores choose its experts, and their shares. `composed.py` defines both kinds.
typedef struct {
    int64_t count;       // Of experts.
    int64_t used;        // By each row.
    const float *scales; // Of each expert's share, or null.
    const float *biases; // Null if the shares are a softmax. Otherwise they are sigmoids, ranked with these added.
    int64_t normalises;  // Whether sigmoids are divided by their sum plus `epsilon`.
    float epsilon;
} Routing;

// What an expert makes of its gate and up products, before its down product.
enum Inner {
    GATED,          // function(gate) * up
    CLAMPED_SWIGLU, // As `composed.py` defines it.
    SQUARED_RELU    // Of up. There is no gate.
};

// A layer's experts. Each matrix has the rows of one expert after those of another, each padded to whole panels.
typedef struct {
    Matrix gates;
    Matrix ups;
    Matrix downs;
    int64_t count;
    int64_t width; // Of an expert's results.
    int inner;
    int function;  // For GATED.
    float limit;   // These two are for CLAMPED_SWIGLU.
    float slope;
} Experts;

// Each row's experts, and what else its result is made of.
typedef struct {
    int64_t rows;
    int64_t used;
    int64_t *chosen;           // [rows][used]
    float *shares;             // [rows][used]
    const float *shared;       // A shared expert's results, [rows][width], or null.
    const float *shared_gates; // [rows]. The shared expert's share is the sigmoid of this.
    const float *residual;     // [rows][width], or null.
} Mix;

// Neighbouring rows, and keys of consecutive positions that they may attend to.
typedef struct {
    int64_t first_row;
    int64_t rows;
    int64_t first_slot; // Where the keys' slots start in `AttentionPlan.slots`.
    int64_t keys;
    int64_t position;   // Of the first key.
} Segment;

typedef struct {
    const Segment *segments; // In the order of their positions.
    int64_t segment_count;
    const int64_t *slots;
    const int64_t *positions; // Of each row.
    int64_t rows;
    int64_t window;           // A row sees so many keys, its own among them. With 0 it sees all.
} AttentionPlan;

// Consecutive rows of one sequence, which take recurrent state from one slot to another, or to the same.
typedef struct {
    int64_t first_row;
    int64_t rows;
    int64_t source;
    int64_t target;
} Stage;

// matmul.c

// out = function(x parts) * (x up) `combine` other. The parts' outputs lie side by side.
// `up` is null or has as many parts. `other` has the shape of `out`.
int matmul(const Matrix *parts, const Matrix *up, int64_t part_count, const float *x, int64_t rows, int64_t stride,
           int function, int combine, const float *other, float *out, int threads);

// out = the matrix's own rows, dequantised, as for an embedding.
void read_rows(const Matrix *matrix, const int64_t *rows, int64_t count, float *out, int threads);

// routing.c

// From scores, [rows][count], to each row's experts and their shares, both [rows][used]. The best comes first.
int route_rows(const Routing *routing, const float *scores, int64_t rows, int64_t *chosen, float *shares, int threads);

// experts.c

// out = each row of x through its experts, mixed. It has the bits of `matmul` for each expert, and then `mix_experts`.
// Unless `routing` is null, this first fills the mix's `chosen` and `shares` from `scores`.
int run_experts(const Experts *experts, const Routing *routing, const float *scores, const Mix *mix, const float *x,
                int64_t stride, float *out, int threads);

// out[row] = the sum over i of shares[row][i] * results[places[row][i]], plus the shared expert's, plus the residual.
// `results` is [rows * used][width].
void mix_experts(const Mix *mix, const float *results, const int64_t *places, int64_t width, float *out, int threads);

// attention.c

// Rounds [rows][kv heads][size] into a pool of 16-bit floats, [kv heads][pool slots][size], at the slots `targets`.
void store(const float *source, int64_t rows, int64_t stride, int64_t kv_heads, int64_t size, uint16_t *pool,
           int64_t pool_slots, const int64_t *targets, int nan_to_zero, int threads);

// Causal attention of queries, [rows][heads][size], to the pools that `store` has filled.
// `sinks` is null, or for each head the score of one more key, whose value is 0.
int attend(const AttentionPlan *plan, const float *queries, int64_t stride, int64_t heads, int64_t size, float scale,
           const float *sinks, const uint16_t *keys, const uint16_t *values, int64_t kv_heads, int64_t pool_slots,
           float *out, int threads);

// recurrence.c. All run the stages in their order.

// A causal convolution of each channel of x, [rows][channels], with `weights`, [taps][channels].
// `tails` is the pool of the last inputs, [slots][taps - 1][channels].
void convolve(const Stage *stages, int64_t stage_count, const float *x, int64_t stride, int64_t channels,
              const float *weights, int64_t taps, float *tails, float *out, int threads);

// The gated delta rule. Queries and keys are [rows][heads][key size], values [rows][heads][value size], and `decay`
// and `strength` [rows][heads]. `states` is the pool, [slots][heads][key size][value size].
int delta_rule(const Stage *stages, int64_t stage_count, const float *queries, int64_t query_stride,
               const float *keys, int64_t key_stride, const float *values, int64_t value_stride, const float *decay,
               const float *strength, int64_t heads, int64_t key_size, int64_t value_size, float *states, float *out,
               int threads);

// Mamba-2's scan. As `delta_rule`, but queries and keys are [rows][groups][key size]: neighbouring heads share them.
void selective_scan(const Stage *stages, int64_t stage_count, const float *queries, int64_t query_stride,
                    const float *keys, int64_t key_stride, const float *values, int64_t value_stride,
                    const float *decay, const float *strength, int64_t groups, int64_t heads, int64_t key_size,
                    int64_t value_size, float *states, float *out, int threads);

// rows.c

// out = function(x), for each number of [rows][size].
void activate(const float *x, int64_t rows, int64_t stride, int64_t size, int function, float *out, int threads);

// RMS norm of each head of x, [rows][heads][size], or layer norm if `centred`. Head h takes line h % lines of `weight`.
void norm(const float *x, int64_t rows, int64_t stride, int64_t heads, int64_t size, const float *weight,
          int64_t lines, float epsilon, int centred, float *out, int threads);

// out = [count][cosine, sine], for angles below a billion.
void cos_sin(const float *angles, int64_t count, float *out, int threads);

// Rotates the first `pairs` neighbouring pairs of each head, in place. `rotations` is [rows][pairs][cosine, sine].
void rotate(float *x, int64_t rows, int64_t stride, int64_t heads, int64_t size, const float *rotations,
            int64_t pairs, int threads);

// probabilities.c. Each takes x, [rows][size].

void sum_rows(const float *x, int64_t rows, int64_t size, float *out);
void log_softmax(const float *x, int64_t rows, int64_t size, float *out, int threads);

// Each row's k largest numbers and their indices, largest first. Of equal numbers, the lower index comes first.
void top_k(const float *x, int64_t rows, int64_t size, int64_t k, float *values, int64_t *indices, int threads);

// threads.c

// Whether the library was built with OpenMP. If not, every kernel runs on one thread, whatever its `threads`.
int has_openmp(void);
