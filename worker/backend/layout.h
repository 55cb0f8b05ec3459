/* Where a sequence's memory lies. A model declares segments; the cache and the kernels find them by
 * offset, and the cache never learns what they hold.
 *
 * All cache memory is equal blocks, so that pages and checkpoints share one budget with no
 * fragmentation. A page is one block. A running sequence's state is one contiguous slot, and a
 * checkpoint is the bytes of a slot cut into blocks. */
#pragma once

#include "common/base.h"

enum {
    PAGE_TOKENS = 64,
    SEGMENT_ALIGNMENT = 256, /* of each offset, and of the sizes of blocks and slots */
};

/* Segments' names, layers, sizes and kinds are part of a model's identity on disk. */
enum segment_kind {
    SEGMENT_PAGED,     /* a token appends `bytes`: token t of a page is at offset + t * bytes */
    SEGMENT_RECURRENT, /* a sequence overwrites `bytes` of its state, and its next token needs them
                        */
    SEGMENT_RESULT,    /* likewise, but they are f32, and serve only to draw that token */
};

struct segment {
    const char *name;
    uint32_t layer;
    struct backend *device;
    enum segment_kind kind;
    size_t bytes;
    size_t offset; /* in a page, or in a slot */
};

struct layout {
    struct segment *segments;
    uint32_t segment_count;
    size_t page_bytes;
    size_t state_bytes;
    bool recurrent; /* some segment is, so a sequence can resume only at a checkpoint */
};

/* Device memory. */
struct storage {
    uint8_t *blocks; /* block b is at blocks + b * block_bytes */
    size_t block_bytes;
    uint8_t *slots; /* slot s is at slots + s * slot_bytes */
    size_t slot_bytes;
};
