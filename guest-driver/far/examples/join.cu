// A filter and a join over tables that are larger than this machine's RAM, after TPC-H's query 12.
//
//     margay cc -O2 join.cu -o join
//     join MIB [DISK]
//
// It makes MIB MiB of rows shaped like TPC-H's ORDERS and LINEITEM, and stores them in far memory
// and, if one is named, on a disk or in a file, WHICH IT OVERWRITES. Then it streams them through
// the GPU from each, checks the answer against one worked out as the rows were made, and prints the
// times. It is not TPC-H: the rows have that benchmark's sizes and roughly its distributions.

#include <cuda_runtime.h>
#include <fcntl.h>
#include <margay_far.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define REQUIRE(condition)                                                    \
    do {                                                                      \
        if (!(condition)) {                                                   \
            fprintf(stderr, "join: line %d: %s failed\n", __LINE__, #condition); \
            exit(1);                                                          \
        }                                                                     \
    } while (0)
#define CUDA(call) REQUIRE((call) == 0)

using Count = unsigned long long;

// Dates are days from 1992-01-01, and money is in cents.
struct Order {
    uint64_t key;
    uint32_t customer, total_price, date, priority;
    char clerk_and_comment[88];
};

struct LineItem {
    uint64_t order;
    uint32_t part, supplier, quantity, price, ship_date, commit_date, receipt_date, ship_mode;
    char instructions_and_comment[88];
};

constexpr uint32_t MAIL = 0, SHIP = 1, SHIP_MODES = 7, HIGH = 1, PRIORITIES = 5;
constexpr uint32_t YEAR_1994 = 731, YEAR_1995 = 1096, LAST_ORDER_DATE = 2405;
constexpr size_t ITEMS_PER_ORDER = 4, BATCH_BYTES = 8 << 20;
constexpr unsigned BLOCK = 256;

// For mail and for ships: the late items of urgent orders, and of the others.
struct Answer {
    Count items[2][2];
};

__host__ __device__ inline bool is_late(const LineItem &item) {
    return item.ship_mode <= SHIP && item.ship_date < item.commit_date && item.commit_date < item.receipt_date &&
           item.receipt_date >= YEAR_1994 && item.receipt_date < YEAR_1995;
}

__host__ __device__ inline uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 31)) * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 29)) * 0xd6e8feb86659fd93;
    return bits ^ (bits >> 32);
}

// The join's hash table: how many items of each order have passed the filter. No key is zero.
struct Slot {
    Count key;
    unsigned items[2];
};

__global__ void build(const LineItem *items, size_t count, Slot *slots, size_t mask) {
    size_t row = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (row >= count || !is_late(items[row])) return;
    Count key = items[row].order;
    for (size_t at = mix(key) & mask;; at = (at + 1) & mask) {
        Count found = atomicCAS(&slots[at].key, 0, key);
        if (found == 0 || found == key) {
            atomicAdd(&slots[at].items[items[row].ship_mode], 1);
            return;
        }
    }
}

__global__ void probe(const Order *orders, size_t count, const Slot *slots, size_t mask, Answer *answer) {
    size_t row = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (row >= count) return;
    for (size_t at = mix(orders[row].key) & mask; slots[at].key != 0; at = (at + 1) & mask) {
        if (slots[at].key != orders[row].key) continue;
        for (uint32_t mode = MAIL; mode <= SHIP; mode++) {
            atomicAdd(&answer->items[mode][orders[row].priority > HIGH], Count{slots[at].items[mode]});
        }
        return;
    }
}

// Any row can be made from its number alone.
static Order make_order(size_t row) {
    uint64_t bits = mix(row + 1);
    Order order{};
    order.key = row / 8 * 32 + row % 8 + 1;
    order.customer = uint32_t(bits >> 44);
    order.total_price = uint32_t(bits >> 8) % 50000000;
    order.date = uint32_t(bits >> 20) % LAST_ORDER_DATE;
    order.priority = uint32_t(bits) % PRIORITIES;
    memset(order.clerk_and_comment, 'a' + int(row % 26), sizeof order.clerk_and_comment);
    return order;
}

static LineItem make_item(size_t row, const Order &order) {
    uint64_t bits = mix(~row);
    LineItem item{};
    item.order = order.key;
    item.part = uint32_t(bits >> 43);
    item.supplier = uint32_t(bits >> 47);
    item.quantity = 1 + uint32_t(bits >> 5) % 50;
    item.price = item.quantity * (90000 + item.part % 110000);
    item.ship_date = order.date + 1 + uint32_t(bits >> 10) % 121;
    item.commit_date = order.date + 30 + uint32_t(bits >> 20) % 61;
    item.receipt_date = item.ship_date + 1 + uint32_t(bits >> 30) % 30;
    item.ship_mode = uint32_t(bits) % SHIP_MODES;
    memset(item.instructions_and_comment, 'A' + int(row % 26), sizeof item.instructions_and_comment);
    return item;
}

// A table, in far memory and at an offset on the disk.
template <typename Row>
struct Table {
    static constexpr size_t BATCH = BATCH_BYTES / sizeof(Row);
    size_t rows;
    off_t offset;
    Row *far = nullptr;

    size_t bytes() const { return rows * sizeof(Row); }
    off_t position(size_t row) const { return offset + off_t(row * sizeof(Row)); }

    template <typename Make>
    void fill(int disk, void *buffer, Make make) {
        CUDA(margayFarAlloc(reinterpret_cast<void **>(&far), bytes(), nullptr));
        for (size_t first = 0; first < rows; first += BATCH) {
            size_t count = std::min(BATCH, rows - first), size = count * sizeof(Row);
            for (size_t row = 0; row < count; row++) static_cast<Row *>(buffer)[row] = make(first + row);
            CUDA(cudaMemcpy(far + first, buffer, size, cudaMemcpyDefault));
            if (disk >= 0) REQUIRE(pwrite(disk, buffer, size, position(first)) == ssize_t(size));
        }
    }
};

// Two of these take turns, so that one batch arrives while the GPU works on the one before.
struct Lane {
    cudaStream_t stream;
    void *on_device, *on_host;
};

// Streams a table through the GPU, from the disk or, if that is negative, from far memory.
template <typename Row, typename Launch>
static void scan(const Table<Row> &table, int disk, Lane (&lanes)[2], Launch launch) {
    for (size_t first = 0; first < table.rows; first += table.BATCH) {
        size_t count = std::min(table.BATCH, table.rows - first), size = count * sizeof(Row);
        Lane &lane = lanes[first / table.BATCH % 2];
        const void *source = table.far + first;
        if (disk >= 0) {
            CUDA(cudaStreamSynchronize(lane.stream));
            REQUIRE(pread(disk, lane.on_host, size, table.position(first)) == ssize_t(size));
            source = lane.on_host;
        }
        CUDA(cudaMemcpyAsync(lane.on_device, source, size, cudaMemcpyDefault, lane.stream));
        launch(static_cast<Row *>(lane.on_device), count, unsigned((count + BLOCK - 1) / BLOCK), lane.stream);
        CUDA(cudaGetLastError());
    }
    CUDA(cudaDeviceSynchronize());
}

static Answer query(const Table<Order> &orders, const Table<LineItem> &items, int disk, Lane (&lanes)[2]) {
    // About one item in 200 passes the filter.
    size_t slot_count = 1024;
    while (slot_count < items.rows / 32) slot_count *= 2;
    Slot *slots;
    Answer *on_device, answer;
    CUDA(cudaMalloc(&slots, slot_count * sizeof(Slot)));
    CUDA(cudaMalloc(&on_device, sizeof answer));
    CUDA(cudaMemset(slots, 0, slot_count * sizeof(Slot)));
    CUDA(cudaMemset(on_device, 0, sizeof answer));
    scan(items, disk, lanes, [&](LineItem *rows, size_t count, unsigned blocks, cudaStream_t stream) {
        build<<<blocks, BLOCK, 0, stream>>>(rows, count, slots, slot_count - 1);
    });
    scan(orders, disk, lanes, [&](Order *rows, size_t count, unsigned blocks, cudaStream_t stream) {
        probe<<<blocks, BLOCK, 0, stream>>>(rows, count, slots, slot_count - 1, on_device);
    });
    CUDA(cudaMemcpy(&answer, on_device, sizeof answer, cudaMemcpyDeviceToHost));
    CUDA(cudaFree(slots));
    CUDA(cudaFree(on_device));
    return answer;
}

static void print(const char *source, const Answer &answer) {
    printf("%-11s mail %llu urgent, %llu other; ship %llu urgent, %llu other", source, answer.items[MAIL][0],
           answer.items[MAIL][1], answer.items[SHIP][0], answer.items[SHIP][1]);
}

int main(int argc, char **argv) {
    char *end = nullptr;
    size_t mebibytes = argc == 2 || argc == 3 ? strtoul(argv[1], &end, 10) : 0;
    if (mebibytes == 0 || mebibytes > 1 << 22 || *end) {
        fprintf(stderr, "usage: join MIB [DISK TO OVERWRITE], with 1 to 4194304 MiB\n");
        return 2;
    }
    int disk = argc == 3 ? open(argv[2], O_RDWR | O_CREAT, 0600) : -1;
    if (argc == 3 && disk < 0) {
        perror(argv[2]);
        return 1;
    }
    Lane lanes[2];
    for (Lane &lane : lanes) {
        CUDA(cudaStreamCreate(&lane.stream));
        CUDA(cudaMalloc(&lane.on_device, BATCH_BYTES));
        CUDA(cudaMallocHost(&lane.on_host, BATCH_BYTES));
    }

    Table<Order> orders{(mebibytes << 20) / (sizeof(Order) + ITEMS_PER_ORDER * sizeof(LineItem)), 0};
    Table<LineItem> items{orders.rows * ITEMS_PER_ORDER, off_t(orders.bytes())};
    Answer expected{};
    orders.fill(disk, lanes[0].on_host, make_order);
    items.fill(disk, lanes[0].on_host, [&](size_t row) {
        Order order = make_order(row / ITEMS_PER_ORDER);
        LineItem item = make_item(row, order);
        if (is_late(item)) expected.items[item.ship_mode][order.priority > HIGH]++;
        return item;
    });
    char node[512];
    CUDA(margayFarGetNode(node, sizeof node, items.far));
    double ram = double(sysconf(_SC_PHYS_PAGES)) * double(sysconf(_SC_PAGESIZE)) / (1 << 20);
    printf("%zu orders and %zu line items at %s: %zu MiB, %.1f times this machine's RAM\n", orders.rows, items.rows,
           node, mebibytes, double(mebibytes) / ram);
    print("expected", expected);
    puts("");

    // Neither timing should pay for compiling the kernels.
    query({1, 0, orders.far}, {1, 0, items.far}, -1, lanes);
    bool is_right = true;
    auto run = [&](const char *source, int from) {
        auto start = std::chrono::steady_clock::now();
        Answer answer = query(orders, items, from, lanes);
        double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        bool agrees = memcmp(&answer, &expected, sizeof answer) == 0;
        print(source, answer);
        printf(": %s, %.2f s, %.0f MiB/s\n", agrees ? "right" : "WRONG", seconds, double(mebibytes) / seconds);
        is_right = is_right && agrees;
        return seconds;
    };
    double from_far = run("far memory", -1);
    if (disk >= 0) {
        REQUIRE(fsync(disk) == 0 && posix_fadvise(disk, 0, 0, POSIX_FADV_DONTNEED) == 0);
        REQUIRE(posix_fadvise(disk, 0, 0, POSIX_FADV_SEQUENTIAL) == 0);
        double from_disk = run("disk", disk);
        printf("the disk took %.2f times as long\n", from_disk / from_far);
    }
    CUDA(margayFarFree(orders.far));
    CUDA(margayFarFree(items.far));
    return is_right ? 0 : 1;
}
