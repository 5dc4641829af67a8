/* Kernels for a CPU's passes of few tokens, in fp32. cpu.py defines PAGE, and calls them.
 *
 * Such a pass costs what reading the weights costs. So a product reads them once, where they lie,
 * and fetches the next rows while it multiplies; a BLAS would first copy them. A token's result
 * does not depend on the other tokens of its pass, nor on the number of threads.
 *
 * The functions with an `omp for` are called by every thread of a parallel region.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, TOKENS = 6 };
#elif defined(__AVX__)
enum { LANES = 8, TOKENS = 3 };
#else
enum { LANES = 4, TOKENS = 3 };
#endif
enum {
    ROWS = 4,        /* A tile of ROWS by TOKENS sums fills the vector registers. */
    SLICE = 1024,    /* So many columns of a tile's weights stay in the first cache, */
    BLOCK = 1 << 16, /* and so many values of the tokens in the second. */
    SPAN = 256,      /* Attention takes so many keys at a time. */
};

typedef int64_t count;
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef float four __attribute__((vector_size(16), aligned(4)));
typedef int32_t order __attribute__((vector_size(16)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define AT(pointer) (*(vector *)(pointer))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* The structures are those of cpu.py, field for field. */
typedef struct {
    const float *weight, *bias;
    count outputs, inputs;
} Linear;

typedef struct {
    const float *weight;
    double epsilon;
} Norm;

typedef struct {
    const int32_t *table;
    const count *slots, *positions;
    count table_width, tokens;
} Places;

typedef struct {
    float *keys, *values;
    const float *sinks;
    count heads, query_heads, key_size, value_size, window;
    double scale, cap;
} Heads;

typedef struct {
    Linear query, key, value, output, gate, up, down;
    Norm before_attention, before_mlp, of_query, of_key;
    Heads heads;
} Layer;

INLINE four folded(vector whole) {
    union { vector whole; four parts[LANES / 4]; } split = {whole};
    four sum = split.parts[0];
    UNROLLED for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
    return sum;
}

INLINE four added_in_pairs(four a, four b) {
    return __builtin_shuffle(a, b, (order){0, 2, 4, 6}) + __builtin_shuffle(a, b, (order){1, 3, 5, 7});
}

/* Adds the dot products of ROWS rows with some tokens to `out`, of which each token has a line.
 * With each vector that it reads, it fetches `pace` more bytes from `ahead`. */
INLINE void tile(const float *const rows[ROWS], int valid, const float *x, count x_width,
                 const int tokens, count length, float *out, count out_width,
                 const char *ahead, count pace) {
    vector sums[TOKENS][ROWS];
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int r = 0; r < ROWS; r++) sums[t][r] = (vector){0};
    count at = 0;
    for (; at + LANES <= length; at += LANES, ahead += pace) {
        UNROLLED for (int line = 0; line < LANES / 4; line++)
            __builtin_prefetch(ahead + 64 * line);
        vector inputs[TOKENS];
        UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = AT(x + t * x_width + at);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            vector weights = AT(rows[r] + at);
#ifdef __x86_64__
            __asm__("" : "+v"(weights)); /* Or gcc reads them again for each token. */
#endif
            UNROLLED for (int t = 0; t < tokens; t++) sums[t][r] += weights * inputs[t];
        }
    }
    four dots[TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++)
        dots[t] = added_in_pairs(added_in_pairs(folded(sums[t][0]), folded(sums[t][1])),
                                 added_in_pairs(folded(sums[t][2]), folded(sums[t][3])));
    for (; at < length; at++)
        UNROLLED for (int t = 0; t < tokens; t++)
            dots[t] += (four){rows[0][at], rows[1][at], rows[2][at], rows[3][at]} * x[t * x_width + at];
    UNROLLED for (int t = 0; t < tokens; t++) {
        if (valid == ROWS) *(four *)(out + t * out_width) += dots[t];
        else UNROLLED for (int r = 0; r < ROWS - 1; r++) if (r < valid) out[t * out_width + r] += dots[t][r];
    }
}

/* The same for any number of tokens. Meanwhile it fetches as many bytes as the rows have. */
INLINE void tiles(const float *first, count row_width, int valid, const float *x, count x_width,
                  count tokens, count length, float *out, count out_width, const float *next) {
    const float *rows[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) rows[r] = first + MIN(r, valid - 1) * row_width;
    const char *ahead = (const char *)next;
    int parts = (tokens + TOKENS - 1) / TOKENS, pace = (ROWS * LANES * 4 + parts - 1) / parts;
    for (count t = 0; t < tokens; t += TOKENS, ahead += pace * (length / LANES)) {
#define TILE(n) \
    case n: \
        tile(rows, valid, x + t * x_width, x_width, MIN(n, TOKENS), length, out + t * out_width, \
             out_width, ahead, pace); \
        break;
        switch (MIN(TOKENS, tokens - t)) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
    }
}

/* The size of equal parts of `whole`: at most about `most`, and a multiple of `unit`. */
INLINE count part_size(count whole, count most, count unit) {
    count parts = (whole + most - 1) / most;
    return ((whole + parts - 1) / parts + unit - 1) / unit * unit;
}

/* Computes a linear layer into `out`, or adds it. A thread does not wait for the others. */
static void multiply(const Linear *layer, const float *x, count tokens, float *out, int adds) {
    const count inputs = layer->inputs, outputs = layer->outputs;
    const count block = part_size(tokens, BLOCK / inputs + 4 * TOKENS, TOKENS);
    const count slice = part_size(inputs, SLICE, LANES);
    for (count first = 0; first < tokens; first += block) {
        const count some = MIN(block, tokens - first);
#pragma omp for schedule(guided, 4) nowait
        for (count row = 0; row < outputs; row += ROWS) {
            const int valid = MIN(ROWS, outputs - row);
            const float *weights = layer->weight + row * inputs;
            float *sums = out + first * outputs + row;
            four start = {0};
            for (int r = 0; layer->bias && r < valid; r++) start[r] = layer->bias[row + r];
            for (count t = 0; t < some && (layer->bias || !adds); t++) {
                float *own = sums + t * outputs;
                if (valid == ROWS) *(four *)own = adds ? *(four *)own + start : start;
                else for (int r = 0; r < valid; r++) own[r] = start[r] + (adds ? own[r] : 0);
            }
            for (count at = 0; at < inputs; at += slice)
                tiles(weights + at, inputs, valid, x + first * inputs + at, inputs, some,
                      MIN(slice, inputs - at), sums, outputs, weights + ROWS * (2 * inputs + at));
        }
    }
}

INLINE vector chosen(integers where, vector yes, vector no) {
    return (vector)((where & (integers)yes) | (~where & (integers)no));
}

/* e^x = 2^n e^r with a small r, for which a short series is exact in fp32. A NaN stays one. */
INLINE vector exponential(vector x) {
    const vector zero = {0};
    x = chosen(x < -87.f, zero - 87.f, chosen(x > 88.f, zero + 88.f, x));
    integers n = __builtin_convertvector(x * (float)M_LOG2E + 127.5f, integers);
    vector whole = __builtin_convertvector(n - 127, vector);
    vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f; /* ln 2, in two parts. */
    vector series = zero + 1;
    UNROLLED for (int k = 7; k; k--) series = 1 + series * (r * (1.f / k));
    return series * (vector)(n << 23);
}

/* Where the cache has one head of a token's sequence at a position, in units of a head. */
INLINE count cell(const Heads *heads, const Places *places, count token, count head, count at) {
    count page = places->table[places->slots[token] * places->table_width + at / PAGE];
    return (page * heads->heads + head) * PAGE + at % PAGE;
}

/* Adds weighted values to `vectors` vectors of one query head's output. */
INLINE void add_values(float *out, const int vectors, const float *const *values, count at,
                       const float *odds, count seen) {
    vector sums[8];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = AT(out + at + v * LANES);
    for (count n = 0; n < seen; n++) {
        const float *later = values[MIN(n + PAGE, seen - 1)] + at;
        UNROLLED for (int v = 0; v < vectors * LANES; v += 16) __builtin_prefetch(later + v, 0, 2);
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] += odds[n] * AT(values[n] + at + v * LANES);
    }
    UNROLLED for (int v = 0; v < vectors; v++) AT(out + at + v * LANES) = sums[v];
}

/* Attends with the query heads of one key head, over one token's history. */
static void attend_head(const Heads *heads, const Places *places, count token, count head,
                        const float *query, float *out) {
    const count group = heads->query_heads / heads->heads, size = heads->value_size;
    const count end = places->positions[token] + 1, key_size = heads->key_size;
    const count first = heads->window && end > heads->window ? end - heads->window : 0;
    const float scale = heads->scale, cap = heads->cap;
    float scores[group][SPAN], top[group], total[group];
    const float *values[SPAN];
    for (count g = 0; g < group; g++) {
        top[g] = heads->sinks ? heads->sinks[head * group + g] : -1e30f;
        total[g] = heads->sinks ? 1 : 0;
    }
    memset(out, 0, group * size * sizeof(float));
    for (count start = first; start < end; start += SPAN) {
        const count seen = MIN(SPAN, end - start), padded = (seen + LANES - 1) / LANES * LANES;
        for (count g = 0; g < group; g++) memset(scores[g], 0, padded * sizeof(float));
        for (count n = 0, valid; n < seen; n += valid) {
            valid = MIN(seen - n, PAGE - (start + n) % PAGE);
            const count own = cell(heads, places, token, head, start + n);
            const count later = cell(heads, places, token, head, MIN(start + n + valid, end - 1));
            for (count r = 0; r < valid; r++) values[n + r] = heads->values + (own + r) * size;
            for (count r = 0; r < valid; r += ROWS)
                tiles(heads->keys + (own + r) * key_size, key_size, MIN(ROWS, valid - r),
                      query, key_size, group, key_size, &scores[0][n + r], SPAN,
                      heads->keys + (later + r) * key_size);
        }
        for (count g = 0; g < group; g++) {
            float *odds = scores[g], *own = out + g * size, most = top[g];
            for (count n = 0; n < seen; n++) odds[n] *= scale;
            for (count n = 0; cap && n < seen; n++) odds[n] = cap * tanhf(odds[n] / cap);
#pragma omp simd reduction(max : most)
            for (count n = 0; n < seen; n++) most = odds[n] > most ? odds[n] : most;
            for (count n = seen; n < padded; n++) odds[n] = -INFINITY;
            vector sum = {0};
            for (count n = 0; n < padded; n += LANES) sum += AT(odds + n) = exponential(AT(odds + n) - most);
            const four parts = folded(sum);
            const float decay = expf(top[g] - most);
            total[g] = total[g] * decay + parts[0] + parts[1] + parts[2] + parts[3];
            top[g] = most;
            for (count at = 0; at < size; at++) own[at] *= decay;
            count at = 0;
            for (; at + 8 * LANES <= size; at += 8 * LANES) add_values(own, 8, values, at, odds, seen);
            for (; at + 4 * LANES <= size; at += 4 * LANES) add_values(own, 4, values, at, odds, seen);
            for (; at + LANES <= size; at += LANES) add_values(own, 1, values, at, odds, seen);
            for (; at < size; at++)
                for (count n = 0; n < seen; n++) own[at] += odds[n] * values[n][at];
        }
    }
    for (count g = 0; g < group; g++)
        for (count at = 0; at < size; at++) out[g * size + at] /= total[g];
}

static void store(const Heads *heads, const Places *places, count token, const float *key,
                  const float *value) {
    for (count head = 0, n = token * heads->heads; head < heads->heads; head++, n++) {
        const count own = cell(heads, places, token, head, places->positions[token]);
        const count keys = heads->key_size, values = heads->value_size;
        memcpy(heads->keys + own * keys, key + n * keys, keys * sizeof(float));
        memcpy(heads->values + own * values, value + n * values, values * sizeof(float));
    }
}

static void attend_all(const Heads *heads, const Places *places, const float *query, float *out) {
    const count group = heads->query_heads / heads->heads;
#pragma omp for schedule(dynamic)
    for (count n = 0; n < places->tokens * heads->heads; n++)
        attend_head(heads, places, n / heads->heads, n % heads->heads,
                    query + n * group * heads->key_size, out + n * group * heads->value_size);
}

static void normalize(const Norm *norm, const float *x, count size, float *out) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (count at = 0; at < size; at++) squares += x[at] * x[at];
    const float factor = 1 / sqrtf(squares / size + norm->epsilon);
    for (count at = 0; at < size; at++) out[at] = norm->weight[at] * (x[at] * factor);
}

/* Normalizes each head if the layer does, and turns it by the token's rotary angles. */
static void rotate(const Norm *norm, float *x, count heads, count size, const float *cos,
                   const float *sin) {
    for (float *own = x; own < x + heads * size; own += size) {
        if (norm->weight) normalize(norm, own, size, own);
        for (count low = 0, high = size / 2; high < size; low++, high++) {
            const float a = own[low], b = own[high];
            own[low] = a * cos[low] - b * sin[low];
            own[high] = b * cos[high] + a * sin[high];
        }
    }
}

void linear(int threads, const Linear *layer, const float *x, count tokens, float *out) {
#pragma omp parallel num_threads(threads)
    multiply(layer, x, tokens, out, 0);
}

/* Stores the tokens' keys and values, and attends. Each is [tokens, heads, size]. */
void attend(int threads, const Heads *heads, const Places *places, const float *query,
            const float *key, const float *value, float *out) {
    for (count token = 0; token < places->tokens; token++) store(heads, places, token, key, value);
#pragma omp parallel num_threads(threads)
    attend_all(heads, places, query, out);
}

/* Runs a whole layer of Llama's kind on `hidden`, in place. For each token, `room` has space for
 * the outputs of its seven linear layers and for one more query. */
void llama_layer(int threads, const Layer *layer, const Places *places, const float *cos,
                 const float *sin, float *hidden, float *room) {
    const Heads *heads = &layer->heads;
    const count tokens = places->tokens, width = layer->query.inputs, size = heads->key_size;
    const count inner = tokens * layer->gate.outputs;
    float *gate = room, *up = gate + inner, *normal = up + inner, *query = normal + tokens * width;
    float *attended = query + tokens * layer->query.outputs;
    float *key = attended + tokens * layer->query.outputs, *value = key + tokens * layer->key.outputs;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (count t = 0; t < tokens; t++)
            normalize(&layer->before_attention, hidden + t * width, width, normal + t * width);
        multiply(&layer->query, normal, tokens, query, 0);
        multiply(&layer->key, normal, tokens, key, 0);
        multiply(&layer->value, normal, tokens, value, 0);
#pragma omp barrier
#pragma omp for
        for (count t = 0; t < tokens; t++) {
            const float *c = cos + t * size, *s = sin + t * size;
            rotate(&layer->of_query, query + t * layer->query.outputs, heads->query_heads, size, c, s);
            rotate(&layer->of_key, key + t * layer->key.outputs, heads->heads, size, c, s);
            store(heads, places, t, key, value);
        }
        attend_all(heads, places, query, attended);
        multiply(&layer->output, attended, tokens, hidden, 1);
#pragma omp barrier
#pragma omp for
        for (count t = 0; t < tokens; t++)
            normalize(&layer->before_mlp, hidden + t * width, width, normal + t * width);
        multiply(&layer->gate, normal, tokens, gate, 0);
        multiply(&layer->up, normal, tokens, up, 0);
#pragma omp barrier
#pragma omp for
        for (count at = 0; at < inner; at += LANES) {
            const vector x = AT(gate + at), gated = x / (1 + exponential(-x)) * AT(up + at);
            if (at + LANES <= inner) AT(gate + at) = gated;
            else memcpy(gate + at, &gated, (inner - at) * sizeof(float));
        }
        multiply(&layer->down, gate, tokens, hidden, 1);
    }
}
