// Seeded random programs of threads, streams, events, copies, kernels and callbacks.
//
// Each thread owns some buffers and borrows shared ones under a lock. Every use of a buffer waits
// for the event of its previous use, so no run has a race, and a model on the host knows what each
// buffer must hold. `RANDOM_SEEDS=N` runs more programs. Each prints a digest of its results.
#include <mutex>

#include "buffer.h"

constexpr int THREADS = 3, STREAMS = 4, BUFFERS = 8, STEPS = 150;

static void affine_on_host(uint32_t *to, const uint32_t *from, size_t count, uint32_t factor,
                           uint32_t addend) {
    for (size_t i = 0; i < count; i++) to[i] = from[i] * factor + addend;
}

// A buffer, what it will hold once its work has run, and the end of that work.
struct Tracked {
    Buffer buffer;
    Bytes model;
    CUevent used = new_event(CU_EVENT_DISABLE_TIMING);

    Tracked(Kind kind, size_t words, uint64_t seed)
        : buffer(kind, 4 * words), model(4 * words, seed) {
        buffer.write(model.data);
    }
    ~Tracked() { CHECK(cuEventDestroy(used)); }

    size_t words() const { return model.size / 4; }
    uint32_t *expected() const { return (uint32_t *)model.data; }

    // The driver may touch pageable memory at any time during a call, so the host waits for it.
    void acquire(CUstream stream) const {
        if (buffer.kind == PAGEABLE) CHECK(cuEventSynchronize(used));
        else CHECK(cuStreamWaitEvent(stream, used, 0));
    }
    void release(CUstream stream) const { CHECK(cuEventRecord(used, stream)); }
};

// A counter that all threads add to, in whatever order they come.
struct Tally {
    std::mutex lock;
    Tracked count{DEVICE, 1, 0};
};

class Worker {
  public:
    Worker(uint64_t seed, Tally &shared) : random{seed}, tally(shared) {
        // Without concurrent access, the host may not touch managed memory while any kernel runs.
        bool with_managed = attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS);
        for (int i = 0; i < BUFFERS; i++) {
            Kind kind = i < 5 ? KINDS[i] : DEVICE;
            size_t words = 1 + random.below(random.below(4) ? 2000 : 100000);
            buffers[i] =
                new Tracked(kind == MANAGED && !with_managed ? PINNED : kind, words, random.next());
        }
        streams[0] = random.below(2) ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
        for (int i = 1; i < STREAMS; i++) streams[i] = new_stream(random.below(2));
    }

    // Returns a digest of everything that the host read back.
    uint64_t run() {
        for (int i = 0; i < STEPS; i++) step();
        for (Tracked *each : buffers) {
            inspect(*each);
            delete each;
        }
        for (int i = 1; i < STREAMS; i++) CHECK(cuStreamDestroy(streams[i]));
        return digest;
    }

  private:
    Random random;
    Tally &tally;
    Tracked *buffers[BUFFERS];
    CUstream streams[STREAMS];
    uint64_t digest = 0;

    void step() {
        Tracked &to = *buffers[random.below(BUFFERS)], &from = *buffers[random.below(BUFFERS)];
        size_t index = random.below(STREAMS), choice = random.below(16);
        CUstream stream = streams[index];
        bool on_gpu = to.buffer.kind != PAGEABLE && from.buffer.kind != PAGEABLE;
        if (choice < 5 && &to != &from) copy(to, from, stream);
        else if (choice < 9 && on_gpu) launch(to, from, stream);
        else if (choice < 10 && on_gpu) fill(to, stream);
        else if (choice < 12 && to.buffer.kind != DEVICE) call_back(to, stream);
        else if (choice < 13) count(stream);
        else if (choice < 14 && index > 0) replace_stream(index);
        else if (choice < 15) inspect(to);
        else overwrite(to);
    }

    void copy(Tracked &to, Tracked &from, CUstream stream) {
        size_t size = 1 + random.below(4 * (to.words() < from.words() ? to.words() : from.words()));
        size_t at = random.below(to.model.size - size + 1),
               source = random.below(from.model.size - size + 1);
        // A copy between two host buffers may ignore the stream.
        if (to.buffer.kind != DEVICE && from.buffer.kind != DEVICE) {
            CHECK(cuEventSynchronize(to.used));
            CHECK(cuEventSynchronize(from.used));
        }
        to.acquire(stream), from.acquire(stream);
        CHECK(cuMemcpyAsync(to.buffer.address + at, from.buffer.address + source, size, stream));
        to.release(stream), from.release(stream);
        memcpy(to.model.data + at, from.model.data + source, size);
    }

    void launch(Tracked &to, Tracked &from, CUstream stream) {
        uint32_t count = 1 + random.below(to.words() < from.words() ? to.words() : from.words());
        uint32_t factor = random.next() | 1, addend = random.next();
        to.acquire(stream), from.acquire(stream);
        CHECK(Affine{to.buffer.for_kernels(), from.buffer.for_kernels(), count, factor, addend}
                  .launch(stream));
        to.release(stream), from.release(stream);
        affine_on_host(to.expected(), from.expected(), count, factor, addend);
    }

    void fill(Tracked &to, CUstream stream) {
        size_t at = random.below(to.model.size), size = random.below(to.model.size - at) / 4;
        uint8_t value = random.next();
        to.acquire(stream);
        CHECK(cuMemsetD8Async(to.buffer.for_kernels() + at, value, size, stream));
        to.release(stream);
        memset(to.model.data + at, value, size);
    }

    void call_back(Tracked &to, CUstream stream) {
        to.acquire(stream);
        CHECK(cuLaunchHostFunc(
            stream,
            [](void *argument) {
                Tracked &target = *(Tracked *)argument;
                uint32_t *words = (uint32_t *)target.buffer.host();
                affine_on_host(words, words, target.words(), 5, 1);
            },
            &to));
        to.release(stream);
        affine_on_host(to.expected(), to.expected(), to.words(), 5, 1);
    }

    void count(CUstream stream) {
        std::lock_guard<std::mutex> held(tally.lock);
        CUdeviceptr word = tally.count.buffer.address;
        uint32_t amount = random.next();
        tally.count.acquire(stream);
        CHECK(Affine{word, word, 1, 1, amount}.launch(stream));
        tally.count.release(stream);
        *tally.count.expected() += amount;
    }

    void replace_stream(size_t index) {
        CHECK(cuStreamDestroy(streams[index]));
        streams[index] = new_stream(random.below(2));
    }

    void inspect(Tracked &tracked) {
        Bytes seen(tracked.model.size);
        CHECK(cuEventSynchronize(tracked.used));
        tracked.buffer.read(seen.data);
        check_bytes(__FILE__, __LINE__, KIND_NAMES[tracked.buffer.kind], seen.data,
                    tracked.model.data, seen.size);
        for (size_t i = 0; i < tracked.words(); i++)
            digest = digest * 1000003 + ((uint32_t *)seen.data)[i];
    }

    void overwrite(Tracked &tracked) {
        CHECK(cuEventSynchronize(tracked.used));
        affine_on_host(tracked.expected(), tracked.expected(), tracked.words(), 3, random.next());
        tracked.buffer.write(tracked.model.data);
    }
};

CASE(results_follow_the_model) {
    start();
    const char *wanted = getenv("RANDOM_SEEDS");
    for (int seed = 0; seed < (wanted ? atoi(wanted) : 6); seed++) {
        Tally tally;
        uint64_t digests[THREADS];
        in_parallel(THREADS, [&](int self) {
            CHECK(cuCtxSetCurrent(context));
            digests[self] = Worker(seed * THREADS + self, tally).run();
        });
        CHECK(cuEventSynchronize(tally.count.used));
        uint32_t total = value_at(tally.count.buffer.address);
        EXPECT_EQ(total, *tally.count.expected());
        printf("digest %d: %08x", seed, total);
        for (uint64_t digest : digests) printf(" %016llx", (unsigned long long)digest);
        printf("\n");
    }
}
