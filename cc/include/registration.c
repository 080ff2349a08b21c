/* The body of a device-linked object. `image` is defined above it, and one UNIT per linked source
 * file below. */

void **__cudaRegisterFatBinary(const void *wrapper);
void __cudaRegisterFatBinaryEnd(void **handle);
void __cudaUnregisterFatBinary(void **handle);
int atexit(void (*function)(void));

static const struct {
    int magic, version;
    const void *image, *unused;
} wrapper = {0x466243b1, 1, image, 0};

static void **handle;

static void unregister(void) { __cudaUnregisterFatBinary(handle); }

/* Constructors run in no known order, so the first unit to arrive registers the image. */
__attribute__((unused)) static void register_unit(void (*register_symbols)(void **)) {
    if (!handle) {
        handle = __cudaRegisterFatBinary(&wrapper);
        atexit(unregister);
    }
    register_symbols(handle);
    __cudaRegisterFatBinaryEnd(handle);
}

/* The reference to the unit's own symbol pulls its object out of an archive. */
#define UNIT(id, note)                                                                     \
    extern const char __fatbinwrap_margay_##id;                                            \
    __attribute__((used)) static const void *const unit_##id[] = {&__fatbinwrap_margay_##id, note}; \
    void __cudaRegisterLinkedBinary_margay_##id(void (*register_symbols)(void **)) {       \
        register_unit(register_symbols);                                                   \
    }

