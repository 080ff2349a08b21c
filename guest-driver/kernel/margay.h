/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The rule that shapes this driver: a page that the host may be using is never
 * given back. The host has let go when it answers UNMAP or CLOSE, refuses a
 * MAP, or when a reset of the device returns.
 *
 * Lock order: client->mutex, device->mutex, device->lock, device->clients.
 */
#ifndef _MARGAY_H
#define _MARGAY_H

#include <linux/completion.h>
#include <linux/fs.h>
#include <linux/kref.h>
#include <linux/miscdevice.h>
#include <linux/mutex.h>
#include <linux/scatterlist.h>
#include <linux/virtio.h>
#include <linux/wait.h>
#include <linux/workqueue.h>
#include <linux/xarray.h>

#include "margay_ioctl.h"
#include "virtio_margay.h"

#define MARGAY_DOORBELLS	128
#define MARGAY_LISTENERS	32

struct margay_listener {
	struct virtio_margay_header header;
	struct virtio_margay_events batch;
};

/**
 * struct margay_device - one device; outlives its removal while files are open
 * @ref: held by the bus, by clients and by exported descriptors
 * @misc: the character device
 * @name: its name
 * @index: the number in its name
 * @mutex: serializes starting and stopping the link, and guards @vdev
 * @vdev: NULL once the device is removed
 * @lock: guards the virtqueues and the fields from @epoch to @silent_ticks
 * @epoch: names this run of the link; 0 while it is down
 * @instance: names the backend that serves @epoch; 0 until it has spoken
 * @vqs: valid while @epoch is set
 * @backlog: requests waiting for room in their virtqueue
 * @busy_doorbells: which of @doorbells the host has yet to return
 * @silent_ticks: runs of @watchdog since the backend last spoke
 * @watchdog: notices a dead backend and dead processes
 * @clients: those that have said hello and are not yet closed, by id
 * @next_client: where the search for a free id starts
 * @last_descriptor: the id of the descriptor exported last
 * @doorbells: buffers of the doorbell virtqueue
 * @listeners: buffers of the event virtqueue
 */
struct margay_device {
	struct kref ref;
	struct miscdevice misc;
	char name[24];
	int index;

	struct mutex mutex;
	struct virtio_device *vdev;

	spinlock_t lock;
	u64 epoch;
	u64 instance;
	struct virtqueue *vqs[VIRTIO_MARGAY_VQ_COUNT];
	struct list_head backlog;
	DECLARE_BITMAP(busy_doorbells, MARGAY_DOORBELLS);
	unsigned int silent_ticks;

	struct delayed_work watchdog;
	struct xarray clients;
	u32 next_client;
	atomic_t last_descriptor;

	struct virtio_margay_header doorbells[MARGAY_DOORBELLS];
	struct margay_listener listeners[MARGAY_LISTENERS];
};

/**
 * struct margay_request - a message for the request virtqueue
 * @ref: held by the sender and by the virtqueue, so the sender can be killed
 * @node: in the device's backlog
 * @done: completed on the reply, or when the link goes down
 * @answered: whether @reply is the host's
 * @header: the first thing that the host reads
 * @reply: what the host writes, with room for @text_room bytes after it
 * @text_room: see @reply
 * @parts: entries in @out
 * @out: @header, then the payload in pieces small enough never to lack memory
 */
struct margay_request {
	struct kref ref;
	struct list_head node;
	struct completion done;
	bool answered;
	struct virtio_margay_header header;
	struct virtio_margay_reply *reply;
	size_t text_room;
	unsigned int parts;
	struct scatterlist out[];
};

/**
 * struct margay_queue - the sleeping side of one command queue
 * @sleepers: threads in MARGAY_IOC_WAIT
 * @address: where it is in the worker; 0 if this slot is free
 * @woken: a wake-up has come that no wait has consumed
 */
struct margay_queue {
	wait_queue_head_t sleepers;
	u64 address;
	atomic_t woken;
};

/**
 * struct margay_client - one open file
 * @ref: held by the file and by @close_work
 * @device: the device that was opened
 * @mm: the only address space that may use this client
 * @mutex: one request at a time; guards changes to @regions and @queues
 * @id: its name to the host; 0 before hello
 * @epoch: the run of the link in which it said hello
 * @granule: the least that its worker can map; more than a page on hugetlbfs
 * @gone: it can no longer reach its worker
 * @closing: @close_work has been queued
 * @regions: memory that the host may be using, by page number in the worker
 * @close_request: allocated early, since closing must not fail
 * @close_work: ends the worker, then frees @regions
 * @closed: @close_work has finished
 * @queues: by number
 */
struct margay_client {
	struct kref ref;
	struct margay_device *device;
	struct mm_struct *mm;
	struct mutex mutex;
	u32 id;
	u64 epoch;
	u32 granule;
	bool gone;
	atomic_t closing;
	struct xarray regions;
	struct margay_request *close_request;
	struct work_struct close_work;
	struct completion closed;
	struct margay_queue queues[VIRTIO_MARGAY_MAX_QUEUES];
};

/* claim.c */
bool margay_has_magic(struct virtio_device *vdev);
int margay_claim_start(struct virtio_driver *driver);
void margay_claim_stop(struct virtio_driver *driver);

/* device.c */
extern struct workqueue_struct *margay_wq;
void margay_device_put(struct margay_device *device);

/* link.c */
void margay_link_init(struct margay_device *device);
int margay_link_up(struct margay_device *device, u64 *epoch);
void margay_link_down(struct margay_device *device, u64 epoch);
void margay_link_remove(struct margay_device *device);
void margay_link_send(struct margay_device *device, u64 epoch, struct margay_request *req);
int margay_link_ring(struct margay_client *client, u32 queue);

/* request.c */
struct margay_request *margay_request_new(u32 op, size_t payload_len, size_t text_room);
void *margay_request_payload(struct margay_request *req, size_t offset);
void margay_request_finish(struct margay_request *req, bool answered);
int margay_request_result(const struct margay_request *req);
void margay_request_put(struct margay_request *req);

/* client.c */
extern const struct file_operations margay_client_fops;
int margay_client_call(struct margay_client *client, struct margay_request *req);
void margay_client_close_queues(struct margay_client *client, u64 address, u64 len);
void margay_clients_notify(struct margay_device *device, u32 id, u32 queue);
void margay_clients_fail(struct margay_device *device);
void margay_clients_close_orphans(struct margay_device *device);

/* region.c */
long margay_region_share(struct margay_client *client, const struct margay_range *range);
long margay_region_lend(struct margay_client *client, const struct margay_range *range);
long margay_region_release(struct margay_client *client, const struct margay_range *range);
int margay_region_mmap(struct margay_client *client, struct vm_area_struct *vma);
void margay_regions_free(struct margay_client *client);
u64 margay_pinned_bytes(void);

/* descriptor.c */
long margay_descriptor_export(struct margay_client *client, struct margay_transfer __user *arg);
long margay_descriptor_import(struct margay_client *client, struct margay_transfer __user *arg);

#endif /* _MARGAY_H */
