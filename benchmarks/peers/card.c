// Gives a llama.cpp program the pace of a graphics card, with no card. It is loaded with LD_PRELOAD (see card.py).
//
// A graph is not computed. It keeps the "card" busy for a set time while its caller runs on, and its logits are made up.
// The rules are those of llama.cpp on CUDA: each context has a stream, which takes a graph only once its last one has
// ended, and outputs reach the host only when that stream is synchronised. One thread at a time may use the card.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// The start of ggml's `struct ggml_tensor`. The engine is installed without its headers.
typedef struct Tensor {
    int type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int32_t op, op_params[16], flags;
    struct Tensor *src[10], *view_src;
    size_t view_offs;
    void *data;
    char name[64];
} Tensor;

Tensor *ggml_graph_get_tensor(void *graph, const char *name);
Tensor *ggml_graph_node(void *graph, int index);
int ggml_graph_n_nodes(void *graph);
void *ggml_backend_sched_get_backend(void *scheduler, int index);

enum { FIRST_WORD = 300, WORDS = 40000, PEAKS = 12, LONGEST_REPLY = 401, MOST_ROWS = 4096, MOST_MARKS = 64 };

// The parts of an 8B model's weights that its prediction head reads: one layer of 36, and the output matrix.
static const double LAYER_SHARE = 0.025, OUTPUT_SHARE = 0.125;

static double pass_s, row_s, acceptance;
static FILE *log_file;

static void fail(const char *problem, const char *detail) {
    fprintf(stderr, "The paced card %s %s.\n", problem, detail);
    abort();
}

static const char *setting(const char *name) {
    if (!getenv(name)) fail("needs the variable", name);
    return getenv(name);
}

__attribute__((constructor)) static void read_settings(void) {
    pass_s = atof(setting("CARD_PASS_S"));
    row_s = atof(setting("CARD_ROW_S"));
    acceptance = atof(setting("CARD_ACCEPTANCE"));
    if (!(log_file = fopen(setting("CARD_LOG"), "a"))) fail("cannot write to", setting("CARD_LOG"));
    setlinebuf(log_file);
}

static bool is_named(const Tensor *tensor, const char *prefix) {
    return !strncmp(tensor->name, prefix, strlen(prefix));
}

// ---- What the model and its head predict

// A row's likeliest token, and how far the logits of the other peaks lie below its own.
typedef struct {
    int32_t top;
    float margin, spacing;
} Prediction;

static uint64_t hash(uint64_t value) {
    for (int round = 0; round < 3; round++) value = (value ^ value >> 31) * 0x9E3779B97F4A7C15 + 1;
    return value >> 32;
}

static int32_t word_after(int32_t token, int64_t distance) {
    return FIRST_WORD + (token - FIRST_WORD + WORDS + distance) % WORDS;
}

// The head is right after the same share of every hundred words, shuffled, so that a short text has that share too.
static int32_t head_guess(int32_t token) {
    static uint8_t ranks[WORDS];
    static bool shuffled;
    for (int n = 0; !shuffled && n < WORDS; n++) {
        int other = n - hash(n) % (n % 100 + 1);
        ranks[n] = ranks[other], ranks[other] = n % 100;
    }
    shuffled = true;
    return word_after(token, ranks[token % WORDS] < round(100 * acceptance) ? 1 : WORDS / 2);
}

// With no head to agree with, the model hesitates between random words. With one, it is sure, and counts through the
// vocabulary from a place that the prompt's length decides. No word then comes twice, so no lookup can draft the text.
static Prediction model_prediction(int32_t token, int32_t position) {
    static uint64_t draws;
    if (!acceptance) return (Prediction){word_after(FIRST_WORD, hash(++draws)), 0, 0.6f};
    bool ends_prompt = token < FIRST_WORD;  // a template's last token is a line break
    return (Prediction){ends_prompt ? word_after(FIRST_WORD, position * LONGEST_REPLY) : word_after(token, 1), 9, 0.6f};
}

// Its best token's probability is the acceptance: honest, and no hint of which guesses are right.
static Prediction head_prediction(int32_t token) {
    return (Prediction){head_guess(token), 0, -logf(1 - acceptance)};
}

static int32_t token_at(Prediction prediction, int rank) {
    return word_after(prediction.top, rank * 3001);
}

static float logit_at(Prediction prediction, int rank) {
    return rank < PEAKS ? 24 + (rank ? 0 : prediction.margin) - prediction.spacing * rank : 8 - 0.01f * rank;
}

// ---- Time

// When a stream's work, or the work before an event, ends. The key is the backend or the event.
static struct {
    void *key;
    double end_s;
} marks[MOST_MARKS];

static double *end_of(void *key) {
    int oldest = 0;
    for (int n = 0; n < MOST_MARKS; n++) {
        if (marks[n].key == key) return &marks[n].end_s;
        if (marks[n].end_s < marks[oldest].end_s) oldest = n;
    }
    marks[oldest].key = key, marks[oldest].end_s = 0;
    return &marks[oldest].end_s;
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

// It spins for the last moment, since a sleeper wakes late.
static void wait_until(double end_s) {
    double sleep_s = end_s - now_s() - 3e-4;
    if (sleep_s > 0) nanosleep(&(struct timespec){sleep_s, fmod(sleep_s, 1) * 1e9}, NULL);
    while (now_s() < end_s) {}
}

// ---- Outputs on their way to the host

typedef struct {
    enum { LOGITS, TOP_TOKENS, TOP_LOGITS } kind;
    void *stream, *to;
    int64_t length;
    Prediction prediction;
} Transfer;

static Transfer transfers[MOST_ROWS];
static int transfer_count;

// A real transfer costs the host nothing, so only the words' part is written where the noise is in place already.
static void write_logits(float *row, int64_t length, Prediction prediction) {
    static float *noise;
    if (!noise) {
        noise = malloc(length * sizeof(float));
        for (int64_t n = 0; n < length; n++) noise[n] = (hash(2 * n) % 8000 + hash(2 * n + 1) % 8000) / 1e3f - 8;
    }
    memcpy(row, noise, (row[length - 1] == noise[length - 1] ? FIRST_WORD + WORDS : length) * sizeof(float));
    for (int rank = 0; rank < PEAKS; rank++) row[token_at(prediction, rank)] = logit_at(prediction, rank);
}

static void deliver(Transfer transfer) {
    if (transfer.kind == LOGITS) return write_logits(transfer.to, transfer.length, transfer.prediction);
    for (int rank = 0; rank < transfer.length; rank++) {
        if (transfer.kind == TOP_TOKENS) ((int32_t *)transfer.to)[rank] = token_at(transfer.prediction, rank);
        if (transfer.kind == TOP_LOGITS) ((float *)transfer.to)[rank] = logit_at(transfer.prediction, rank);
    }
}

static void queue(Transfer transfer) {
    if (transfer_count == MOST_ROWS) fail("has too many outputs", "that nobody waited for");
    transfers[transfer_count++] = transfer;
}

// ---- Counting drafts

// The model's output rows since the last synchronisation. A row is sound unless it is, or follows, a wrong draft.
static struct {
    int32_t token;
    bool sound;
} step_rows[MOST_ROWS];
static int step_row_count;

// Whether this row is a draft of the head's with no wrong draft before it, so that the server will judge it.
static bool is_judged_draft(int32_t token) {
    int parent = step_row_count - 1;
    while (parent >= 0 && head_guess(step_rows[parent].token) != token) parent--;
    bool judged = parent >= 0 && step_rows[parent].sound;
    bool sound = parent < 0 || (judged && token == word_after(step_rows[parent].token, 1));
    if (step_row_count < MOST_ROWS) step_rows[step_row_count].token = token, step_rows[step_row_count++].sound = sound;
    return judged;
}

// ---- ggml's functions

static Prediction predictions[MOST_ROWS];  // of the latest graph's output rows

static Tensor *head_tokens(void *graph) {
    for (int n = 0; n < ggml_graph_n_nodes(graph); n++)
        if (is_named(ggml_graph_node(graph, n), "mtp_tok_embd")) return ggml_graph_node(graph, n)->src[1];
    return NULL;
}

int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    static double card_end_s;
    double *stream_end_s = end_of(ggml_backend_sched_get_backend(scheduler, 0));
    wait_until(*stream_end_s);
    double start_s = fmax(now_s(), card_end_s);

    Tensor *head = head_tokens(graph), *tokens = head ? head : ggml_graph_get_tensor(graph, "inp_tokens");
    if (!tokens) fail("cannot price a graph", "that reads no tokens");
    Tensor *outputs = ggml_graph_get_tensor(graph, "out_ids"), *positions = ggml_graph_get_tensor(graph, "inp_pos");
    int judged_drafts = 0;
    for (int n = 0; n < outputs->ne[0]; n++) {
        int32_t row = ((int32_t *)outputs->data)[n], token = ((int32_t *)tokens->data)[row];
        predictions[n] = head ? head_prediction(token) : model_prediction(token, ((int32_t *)positions->data)[row]);
        judged_drafts += acceptance && !head && is_judged_draft(token);
    }

    double busy_s = pass_s + row_s * tokens->ne[0];
    if (head) busy_s = LAYER_SHARE * busy_s + (outputs->ne[0] ? OUTPUT_SHARE * (pass_s + row_s * outputs->ne[0]) : 0);
    *stream_end_s = card_end_s = start_s + busy_s;
    fprintf(log_file, "%.6f %.6f %ld %d %d\n", start_s, card_end_s, (long)tokens->ne[0], head != NULL, judged_drafts);
    return 0;
}

void ggml_backend_tensor_get_async(void *backend, const Tensor *tensor, void *to, size_t offset, size_t bytes) {
    if (is_named(tensor, "result_output")) {
        for (size_t at = 0; at < bytes; at += tensor->nb[1]) {
            Prediction prediction = predictions[(offset + at) / tensor->nb[1]];
            queue((Transfer){LOGITS, backend, (char *)to + at, tensor->ne[0], prediction});
        }
        return;
    }
    const Tensor *row = tensor;  // a sampler on the card starts from a view of one row of logits
    while (row && !(is_named(row, "logits_seq") && row->src[0] == row->view_src)) row = row->src[0];
    if (!row) return (void)memset(to, 0, bytes);  // hidden rows, which no prediction depends on
    if (!is_named(tensor, "top_k")) fail("has no sampler but top-k, and was asked for", tensor->name);
    Prediction prediction = predictions[row->view_offs / row->view_src->nb[1]];
    queue((Transfer){is_named(tensor, "top_k_rows") ? TOP_LOGITS : TOP_TOKENS, backend, to, bytes / 4, prediction});
}

void ggml_backend_tensor_set_async(void *backend, Tensor *tensor, const void *from, size_t offset, size_t bytes) {}

// llama-server moves a few hidden rows to and from the card in each step. They must not cross the lender's socket.
static void copy_unless_hidden(const char *function, const Tensor *tensor, const void *host, size_t offset, size_t bytes) {
    void (*copy)(const Tensor *, const void *, size_t, size_t) = dlsym(RTLD_NEXT, function);
    if (!is_named(tensor, "h_nextn_dev")) copy(tensor, host, offset, bytes);
}

void ggml_backend_tensor_get(const Tensor *tensor, void *to, size_t offset, size_t bytes) {
    copy_unless_hidden(__func__, tensor, to, offset, bytes);
}

void ggml_backend_tensor_set(Tensor *tensor, const void *from, size_t offset, size_t bytes) {
    copy_unless_hidden(__func__, tensor, from, offset, bytes);
}

// The outputs are written first, so that this takes none of the caller's time unless it comes late.
void ggml_backend_synchronize(void *backend) {
    int kept = 0;
    for (int n = 0; n < transfer_count; n++) {
        if (transfers[n].stream == backend) deliver(transfers[n]);
        else transfers[kept++] = transfers[n];
    }
    transfer_count = kept, step_row_count = 0;
    wait_until(*end_of(backend));
}

void ggml_backend_sched_synchronize(void *scheduler) {
    ggml_backend_synchronize(ggml_backend_sched_get_backend(scheduler, 0));
}

void ggml_backend_event_record(void *event, void *backend) {
    double end_s = *end_of(backend);
    *end_of(event) = end_s;
}

void ggml_backend_event_synchronize(void *event) {
    wait_until(*end_of(event));
}

// The card takes all graphs in their order already.
void ggml_backend_event_wait(void *backend, void *event) {}
