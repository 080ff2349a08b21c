// SPDX-License-Identifier: GPL-2.0-only
/* Messages for the request virtqueue. */

#include <linux/slab.h>

#include "margay.h"

#define PIECE_SIZE 4096

static void request_free(struct kref *ref)
{
	struct margay_request *req = container_of(ref, struct margay_request, ref);
	unsigned int i;

	for (i = 1; i < req->parts; i++)
		kfree(sg_virt(&req->out[i]));
	kfree(req->reply);
	kfree(req);
}

void margay_request_put(struct margay_request *req)
{
	kref_put(&req->ref, request_free);
}

struct margay_request *margay_request_new(u32 op, size_t payload_len, size_t text_room)
{
	unsigned int parts = 1 + DIV_ROUND_UP(payload_len, PIECE_SIZE);
	struct margay_request *req;

	req = kzalloc(struct_size(req, out, parts), GFP_KERNEL_ACCOUNT);
	if (!req)
		return NULL;
	kref_init(&req->ref);
	init_completion(&req->done);
	req->header.magic = cpu_to_le32(VIRTIO_MARGAY_MAGIC);
	req->header.op = cpu_to_le32(op);
	req->text_room = text_room;
	req->reply = kzalloc(sizeof(*req->reply) + text_room, GFP_KERNEL_ACCOUNT);
	if (!req->reply)
		goto put;

	sg_init_table(req->out, parts);
	sg_set_buf(&req->out[0], &req->header, sizeof(req->header));
	for (req->parts = 1; req->parts < parts; req->parts++) {
		size_t len = min_t(size_t, payload_len, PIECE_SIZE);
		void *piece = kzalloc(len, GFP_KERNEL_ACCOUNT);

		if (!piece)
			goto put;
		sg_set_buf(&req->out[req->parts], piece, len);
		payload_len -= len;
	}
	return req;

put:
	margay_request_put(req);
	return NULL;
}

/* The payload is contiguous up to the next multiple of 4096. */
void *margay_request_payload(struct margay_request *req, size_t offset)
{
	return sg_virt(&req->out[1 + offset / PIECE_SIZE]) + offset % PIECE_SIZE;
}

/* Wakes the sender, and drops the virtqueue's reference. */
void margay_request_finish(struct margay_request *req, bool answered)
{
	req->answered = answered;
	complete(&req->done);
	margay_request_put(req);
}

int margay_request_result(const struct margay_request *req)
{
	if (!req->answered)
		return -ENODEV;

	switch (le32_to_cpu(req->reply->status)) {
	case VIRTIO_MARGAY_S_OK:
		return 0;
	case VIRTIO_MARGAY_S_INVALID:
		return -EINVAL;
	case VIRTIO_MARGAY_S_UNSUPPORTED:
		return -EOPNOTSUPP;
	case VIRTIO_MARGAY_S_LIMIT:
		return -EDQUOT;
	case VIRTIO_MARGAY_S_GONE:
		return -ENODEV;
	case VIRTIO_MARGAY_S_VERSION:
		return -EPROTONOSUPPORT;
	default:
		return -EREMOTEIO;
	}
}
