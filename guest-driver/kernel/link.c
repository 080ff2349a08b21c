// SPDX-License-Identifier: GPL-2.0-only
/*
 * The link to the backend: its three virtqueues, and noticing that it is gone.
 *
 * No hypervisor tells a guest that a vhost-user backend has died, and one that
 * takes over finds requests repeated or lost. So the backend speaks on the
 * event virtqueue every second and says who it is. Silence or a stranger takes
 * the link down, by a reset; the next client brings it up in a new epoch.
 */

#include <linux/delay.h>
#include <linux/module.h>
#include <linux/random.h>
#include <linux/sched/signal.h>
#include <linux/version.h>
#include <linux/virtio_config.h>

#include "margay.h"

/* The longest request is a header, 64 pieces of runs and a reply. */
#define MIN_RING_SIZE 128
/* How long a device that is being removed waits to hear from its backend. */
#define DISMISS_PATIENCE (4 * HZ)

static unsigned int timeout = 4;
module_param(timeout, uint, 0644);
MODULE_PARM_DESC(timeout, "Seconds of silence that mean the backend is dead (default 4, least 2)");

static void fill_header(struct virtio_margay_header *header, u32 op, u64 epoch)
{
	*header = (struct virtio_margay_header) {
		.magic = cpu_to_le32(VIRTIO_MARGAY_MAGIC),
		.op = cpu_to_le32(op),
		.epoch = cpu_to_le64(epoch),
	};
}

/* Moves as much of the backlog as fits into the virtqueue. */
static void offer_requests(struct margay_device *device)
{
	struct virtqueue *vq = device->vqs[VIRTIO_MARGAY_VQ_REQUEST];
	struct margay_request *req, *next;

	lockdep_assert_held(&device->lock);

	list_for_each_entry_safe(req, next, &device->backlog, node) {
		struct scatterlist in, *lists[] = { req->out, &in };

		sg_init_one(&in, req->reply, sizeof(*req->reply) + req->text_room);
		if (virtqueue_add_sgs(vq, lists, 1, 1, req, GFP_ATOMIC))
			break;
		list_del(&req->node);
	}
}

/* Completes @req some time, with the host's reply or because @epoch is over. */
void margay_link_send(struct margay_device *device, u64 epoch, struct margay_request *req)
{
	kref_get(&req->ref);
	req->header.epoch = cpu_to_le64(epoch);

	spin_lock_irq(&device->lock);
	if (device->epoch == epoch) {
		list_add_tail(&req->node, &device->backlog);
		offer_requests(device);
		virtqueue_kick(device->vqs[VIRTIO_MARGAY_VQ_REQUEST]);
	} else {
		margay_request_finish(req, false);
	}
	spin_unlock_irq(&device->lock);
}

static void on_replies(struct virtqueue *vq)
{
	struct margay_device *device = vq->vdev->priv;
	struct margay_request *req;
	unsigned long flags;
	unsigned int len;

	spin_lock_irqsave(&device->lock, flags);
	if (!device->epoch)
		goto unlock;
	while ((req = virtqueue_get_buf(vq, &len)))
		margay_request_finish(req, len >= sizeof(*req->reply));
	if (!list_empty(&device->backlog)) {
		offer_requests(device);
		virtqueue_kick(vq);
	}
unlock:
	spin_unlock_irqrestore(&device->lock, flags);
}

static int try_ring(struct margay_client *client, u32 queue)
{
	struct margay_device *device = client->device;
	struct virtqueue *vq = device->vqs[VIRTIO_MARGAY_VQ_DOORBELL];
	struct virtio_margay_header *bell;
	struct scatterlist out;
	unsigned int slot, len;
	int err;

	if (device->epoch != client->epoch)
		return -ENODEV;

	/* Used doorbells are collected here, which saves an interrupt for each. */
	while ((bell = virtqueue_get_buf(vq, &len)))
		__clear_bit(bell - device->doorbells, device->busy_doorbells);
	slot = find_first_zero_bit(device->busy_doorbells, MARGAY_DOORBELLS);
	if (slot == MARGAY_DOORBELLS)
		return -ENOSPC;

	bell = &device->doorbells[slot];
	fill_header(bell, VIRTIO_MARGAY_OP_RING, client->epoch);
	bell->client = cpu_to_le32(client->id);
	bell->object = cpu_to_le32(queue);
	sg_init_one(&out, bell, sizeof(*bell));
	err = virtqueue_add_outbuf(vq, &out, 1, bell, GFP_ATOMIC);
	if (err)
		return err;
	__set_bit(slot, device->busy_doorbells);
	virtqueue_kick(vq);
	return 0;
}

int margay_link_ring(struct margay_client *client, u32 queue)
{
	for (;;) {
		int err;

		spin_lock_irq(&client->device->lock);
		err = try_ring(client, queue);
		spin_unlock_irq(&client->device->lock);
		if (err != -ENOSPC)
			return err;
		if (signal_pending(current))
			return -ERESTARTSYS;
		schedule_timeout_interruptible(1);
	}
}

static void offer_listener(struct margay_device *device, struct margay_listener *listener)
{
	struct scatterlist out, in, *lists[] = { &out, &in };

	fill_header(&listener->header, VIRTIO_MARGAY_OP_LISTEN, device->epoch);
	sg_init_one(&out, &listener->header, sizeof(listener->header));
	sg_init_one(&in, &listener->batch, sizeof(listener->batch));
	/* There is always room. A broken virtqueue falls silent, and is then reset. */
	virtqueue_add_sgs(device->vqs[VIRTIO_MARGAY_VQ_EVENT], lists, 1, 1, listener, GFP_ATOMIC);
}

/* Returns false if @batch is not from the backend that we started with. */
static bool deliver(struct margay_device *device, const struct virtio_margay_events *batch)
{
	u32 i, count = min_t(u32, le32_to_cpu(batch->count), VIRTIO_MARGAY_MAX_EVENTS);
	u64 instance = le64_to_cpu(batch->instance);

	if (!device->instance)
		device->instance = instance;
	if (!instance || instance != device->instance)
		return false;

	device->silent_ticks = 0;
	for (i = 0; i < count; i++)
		margay_clients_notify(device, le32_to_cpu(batch->events[i].client),
				      le32_to_cpu(batch->events[i].queue));
	return true;
}

static void on_events(struct virtqueue *vq)
{
	struct margay_device *device = vq->vdev->priv;
	struct margay_listener *listener;
	unsigned long flags;
	unsigned int len;

	spin_lock_irqsave(&device->lock, flags);
	if (!device->epoch)
		goto unlock;
	while ((listener = virtqueue_get_buf(vq, &len))) {
		if (len < sizeof(listener->batch) || !deliver(device, &listener->batch)) {
			device->silent_ticks = INT_MAX;
			mod_delayed_work(margay_wq, &device->watchdog, 0);
			goto unlock;
		}
		offer_listener(device, listener);
	}
	virtqueue_kick(vq);
unlock:
	spin_unlock_irqrestore(&device->lock, flags);
}

/* Counts its own runs, not time, which jumps when a paused guest resumes. */
static void watchdog(struct work_struct *work)
{
	struct margay_device *device = container_of(work, struct margay_device, watchdog.work);
	bool dead;
	u64 epoch;

	spin_lock_irq(&device->lock);
	epoch = device->epoch;
	dead = ++device->silent_ticks > max(READ_ONCE(timeout), 2U);
	if (epoch && !dead)
		queue_delayed_work(margay_wq, &device->watchdog, HZ);
	spin_unlock_irq(&device->lock);

	if (epoch && dead) {
		pr_err("margay%d: lost the backend: is it running, and is guest RAM shared?\n",
		       device->index);
		margay_link_down(device, epoch);
	}
	margay_clients_close_orphans(device);
}

static int find_virtqueues(struct virtio_device *vdev, struct virtqueue **vqs)
{
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 11, 0)
	struct virtqueue_info info[] = {
		{ "request", on_replies }, { "doorbell", NULL }, { "event", on_events },
	};

	return virtio_find_vqs(vdev, VIRTIO_MARGAY_VQ_COUNT, vqs, info, NULL);
#else
	static const char * const names[] = { "request", "doorbell", "event" };
	vq_callback_t *callbacks[] = { on_replies, NULL, on_events };

	return virtio_find_vqs(vdev, VIRTIO_MARGAY_VQ_COUNT, vqs, callbacks, names, NULL);
#endif
}

/* Takes the device from any state to having empty virtqueues. */
static int set_up(struct virtio_device *vdev, struct virtqueue **vqs)
{
	int err;

	virtio_reset_device(vdev);
	virtio_add_status(vdev, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	virtio_add_status(vdev, VIRTIO_CONFIG_S_DRIVER);
	err = vdev->config->finalize_features(vdev);
	if (err)
		return err;
	virtio_add_status(vdev, VIRTIO_CONFIG_S_FEATURES_OK);

	err = find_virtqueues(vdev, vqs);
	if (!err && virtqueue_get_vring_size(vqs[VIRTIO_MARGAY_VQ_REQUEST]) < MIN_RING_SIZE) {
		vdev->config->del_vqs(vdev);
		err = -EINVAL;
	}
	if (err)
		dev_err(&vdev->dev, "needs %d virtqueues of %d entries or more (error %d)\n",
			VIRTIO_MARGAY_VQ_COUNT, MIN_RING_SIZE, err);
	return err;
}

static int start(struct margay_device *device)
{
	struct margay_request *req;
	int i, err;

	req = margay_request_new(VIRTIO_MARGAY_OP_START, 0, 0);
	if (!req)
		return -ENOMEM;
	err = set_up(device->vdev, device->vqs);
	if (err) {
		margay_request_put(req);
		return err;
	}

	/* START is there before the device runs, so the backend sees it first. */
	spin_lock_irq(&device->lock);
	device->epoch = get_random_u64() | 1;
	device->instance = 0;
	device->silent_ticks = 0;
	bitmap_zero(device->busy_doorbells, MARGAY_DOORBELLS);
	req->header.epoch = cpu_to_le64(device->epoch);
	req->header.value = cpu_to_le64(VIRTIO_MARGAY_VERSION);
	list_add_tail(&req->node, &device->backlog);
	offer_requests(device);
	for (i = 0; i < MARGAY_LISTENERS; i++)
		offer_listener(device, &device->listeners[i]);
	spin_unlock_irq(&device->lock);

	virtio_device_ready(device->vdev);
	virtqueue_notify(device->vqs[VIRTIO_MARGAY_VQ_REQUEST]);
	mod_delayed_work(margay_wq, &device->watchdog, HZ);
	return 0;
}

static void stop(struct margay_device *device)
{
	struct margay_request *req, *next;
	LIST_HEAD(unanswered);
	int i;

	/* First: whoever sees the epoch end may free what the host was using. */
	virtio_reset_device(device->vdev);

	spin_lock_irq(&device->lock);
	device->epoch = 0;
	list_splice_init(&device->backlog, &unanswered);
	spin_unlock_irq(&device->lock);

	margay_clients_fail(device);
	while ((req = virtqueue_detach_unused_buf(device->vqs[VIRTIO_MARGAY_VQ_REQUEST])))
		list_add_tail(&req->node, &unanswered);
	list_for_each_entry_safe(req, next, &unanswered, node)
		margay_request_finish(req, false);
	for (i = VIRTIO_MARGAY_VQ_DOORBELL; i < VIRTIO_MARGAY_VQ_COUNT; i++)
		while (virtqueue_detach_unused_buf(device->vqs[i]))
			;
	device->vdev->config->del_vqs(device->vdev);
}

void margay_link_init(struct margay_device *device)
{
	mutex_init(&device->mutex);
	spin_lock_init(&device->lock);
	INIT_LIST_HEAD(&device->backlog);
	INIT_DELAYED_WORK(&device->watchdog, watchdog);
}

/* Starts the link unless it is up, and tells its epoch. Does not wait for the backend. */
int margay_link_up(struct margay_device *device, u64 *epoch)
{
	int err = mutex_lock_killable(&device->mutex);

	if (err)
		return err;
	if (!device->vdev)
		err = -ENODEV;
	else if (!device->epoch)
		err = start(device);
	if (!err)
		*epoch = device->epoch;
	mutex_unlock(&device->mutex);
	return err;
}

/* On return the host has let go of everything that it was given in @epoch. */
void margay_link_down(struct margay_device *device, u64 epoch)
{
	mutex_lock(&device->mutex);
	if (epoch && device->epoch == epoch)
		stop(device);
	mutex_unlock(&device->mutex);
}

/*
 * A reset only pauses the workers, which keep their GPU memory until a new
 * epoch starts. None would after an unplug, so one is started for the purpose.
 */
static void dismiss_workers(struct margay_device *device)
{
	unsigned long deadline = jiffies + DISMISS_PATIENCE;

	if (start(device))
		return;
	while (!READ_ONCE(device->instance) && time_before(jiffies, deadline))
		msleep(20);
	stop(device);
}

void margay_link_remove(struct margay_device *device)
{
	bool has_clients;

	mutex_lock(&device->mutex);
	has_clients = !xa_empty(&device->clients);
	if (device->epoch)
		stop(device);
	if (has_clients)
		dismiss_workers(device);
	virtio_reset_device(device->vdev);
	device->vdev = NULL;
	mutex_unlock(&device->mutex);
	cancel_delayed_work_sync(&device->watchdog);
}
