/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
/* What passes between this module and the backend. See docs/device.md. */
#ifndef _VIRTIO_MARGAY_H
#define _VIRTIO_MARGAY_H

#include <linux/types.h>

#define VIRTIO_MARGAY_VERSION 1

/* Not registered with OASIS. */
#define VIRTIO_ID_MARGAY 63

/* "MRGY". It opens every message, and is the block size that no disk has. */
#define VIRTIO_MARGAY_MAGIC		0x5947524d
#define VIRTIO_MARGAY_MAGIC_OFFSET	20

#define VIRTIO_MARGAY_VQ_REQUEST	0
#define VIRTIO_MARGAY_VQ_DOORBELL	1
#define VIRTIO_MARGAY_VQ_EVENT		2
#define VIRTIO_MARGAY_VQ_COUNT		3

/* The most bytes in a greeting or a reason. */
#define VIRTIO_MARGAY_MAX_TEXT		4096
#define VIRTIO_MARGAY_MAX_RUNS		16384
#define VIRTIO_MARGAY_MAX_QUEUES	1024
#define VIRTIO_MARGAY_MAX_EVENTS	30

#define VIRTIO_MARGAY_OP_START		1
#define VIRTIO_MARGAY_OP_OPEN		2
#define VIRTIO_MARGAY_OP_CLOSE		3
#define VIRTIO_MARGAY_OP_MAP		4
#define VIRTIO_MARGAY_OP_UNMAP		5
#define VIRTIO_MARGAY_OP_OPEN_QUEUE	6
#define VIRTIO_MARGAY_OP_EXPORT		7
#define VIRTIO_MARGAY_OP_IMPORT		8
#define VIRTIO_MARGAY_OP_FORGET		9
#define VIRTIO_MARGAY_OP_RING		10
#define VIRTIO_MARGAY_OP_LISTEN		11

#define VIRTIO_MARGAY_S_OK		0
#define VIRTIO_MARGAY_S_INVALID		1
#define VIRTIO_MARGAY_S_UNSUPPORTED	2
#define VIRTIO_MARGAY_S_LIMIT		3
#define VIRTIO_MARGAY_S_REFUSED		4
#define VIRTIO_MARGAY_S_GONE		5
#define VIRTIO_MARGAY_S_VERSION		6

/* In place of a queue's number: the client's worker has ended. */
#define VIRTIO_MARGAY_EVENT_GONE	0xffffffff

/* Opens every buffer on every virtqueue. */
struct virtio_margay_header {
	__le32 magic;
	__le32 op;
	__le64 epoch;
	__le32 client;
	__le32 object;
	__le64 address;
	__le64 value;
};

/* Physically contiguous guest memory. */
struct virtio_margay_run {
	__le64 address;
	__le64 len;
};

/* Followed by text_len bytes. */
struct virtio_margay_reply {
	__le32 status;
	__le32 text_len;
	__le64 value;
};

struct virtio_margay_event {
	__le32 client;
	__le32 queue;
};

struct virtio_margay_events {
	__le64 instance;
	__le32 count;
	__le32 reserved;
	struct virtio_margay_event events[VIRTIO_MARGAY_MAX_EVENTS];
};

#endif /* _VIRTIO_MARGAY_H */
