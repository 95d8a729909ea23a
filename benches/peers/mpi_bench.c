/* The workloads of `tickwire bench`, for two MPI ranks.
 * Usage: mpi_bench WORKLOAD:N...   N is a size in bytes, or for `match` the number of receives.
 * Prints one "workload N value" row for each, the median of REPS timed repetitions. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { REPS = 7, WINDOW = 64, DEEPEST = 16384 };
static const size_t ARENA = 64u << 20;
static int me, peer;
static char *out, *in;
static MPI_Request req[DEEPEST];
#define W MPI_COMM_WORLD

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static double median_seconds(void (*round)(int, int), int a, int b) {
    double t[REPS];
    round(a, b);
    for (int r = 0; r < REPS; r++) {
        MPI_Barrier(W);
        double start = MPI_Wtime();
        round(a, b);
        t[r] = MPI_Wtime() - start;
    }
    qsort(t, REPS, sizeof *t, ascending);
    return t[REPS / 2];
}

static void ack(void) {
    if (me) MPI_Send(0, 0, MPI_BYTE, 0, 32000, W);
    else MPI_Recv(0, 0, MPI_BYTE, 1, 32000, W, MPI_STATUS_IGNORE);
}

static void pingpong(int size, int rounds) {
    for (int i = 0; i < rounds; i++) {
        if (!me) MPI_Send(out, size, MPI_BYTE, peer, 1, W);
        MPI_Recv(in, size, MPI_BYTE, peer, 1, W, MPI_STATUS_IGNORE);
        if (me) MPI_Send(out, size, MPI_BYTE, peer, 1, W);
    }
}

/* Each message of a window has its own buffer on both sides, as far as the arena allows. */
static void stream(int size, int windows) {
    for (int i = 0; i < windows; i++) {
        for (int w = 0; w < WINDOW; w++) {
            size_t at = (size_t)w * size % ARENA;
            if (me) MPI_Irecv(in + at, size, MPI_BYTE, 0, 2, W, &req[w]);
            else MPI_Isend(out + at, size, MPI_BYTE, 1, 2, W, &req[w]);
        }
        MPI_Waitall(WINDOW, req, MPI_STATUSES_IGNORE);
        ack();
    }
}

/* `depth` receives with distinct tags, matched in the reverse of the order they were posted in. */
static void deep_match(int depth, int rounds) {
    for (int i = 0; i < rounds; i++) {
        if (me) for (int t = 0; t < depth; t++) MPI_Irecv(in + 8 * t, 8, MPI_BYTE, 0, t, W, &req[t]);
        ack();
        if (!me) for (int t = depth; t--;) MPI_Isend(out, 8, MPI_BYTE, 1, t, W, &req[t]);
        MPI_Waitall(depth, req, MPI_STATUSES_IGNORE);
    }
    ack();
}

/* Seconds a round, with as many rounds in a repetition as take about 20 ms. */
static double seconds_per_round(void (*round)(int, int), int n) {
    int rounds = 1;
    round(n, 1);
    for (;;) {
        MPI_Barrier(W);
        double start = MPI_Wtime();
        round(n, rounds);
        double short_by = 0.02 / (MPI_Wtime() - start);
        MPI_Bcast(&short_by, 1, MPI_DOUBLE, 0, W);
        if (short_by < 1.5) return median_seconds(round, n, rounds) / rounds;
        rounds = rounds * (short_by < 16 ? short_by : 16) + 1;
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(W, &me);
    peer = 1 - me;
    out = memset(aligned_alloc(4096, ARENA), 1, ARENA);
    in = memset(aligned_alloc(4096, ARENA), 2, ARENA);
    for (int i = 1; i < argc; i++) {
        char name[16];
        int n;
        double value;
        if (sscanf(argv[i], "%15[a-z]:%d", name, &n) != 2) MPI_Abort(W, 2);
        if (!strcmp(name, "latency")) value = seconds_per_round(pingpong, n) / 2 * 1e9;
        else if (!strcmp(name, "match")) value = seconds_per_round(deep_match, n) / n * 1e9;
        else if (!strcmp(name, "rate")) value = WINDOW / seconds_per_round(stream, n) / 1e6;
        else value = (double)WINDOW * n / seconds_per_round(stream, n) / 1e9;
        if (!me) printf("%s %d %g\n", name, n, value);
    }
    MPI_Finalize();
}
