// SPDX-License-Identifier: GPL-2.0-only
/* An open /dev/margayN: one process's worker and command queues. */

#include <linux/mm.h>
#include <linux/module.h>
#include <linux/nospec.h>
#include <linux/sched/mm.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "margay.h"

/* How long the last close waits, so that the next program finds the GPU's memory free. */
#define CLOSE_PATIENCE (2 * HZ)

static void client_free(struct kref *ref)
{
	struct margay_client *client = container_of(ref, struct margay_client, ref);

	margay_request_put(client->close_request);
	mmdrop(client->mm);
	margay_device_put(client->device);
	kvfree(client);
}

static void fail(struct margay_client *client)
{
	int i;

	WRITE_ONCE(client->gone, true);
	for (i = 0; i < VIRTIO_MARGAY_MAX_QUEUES; i++)
		if (READ_ONCE(client->queues[i].address))
			wake_up_all(&client->queues[i].sleepers);
}

/*
 * Sends @req and waits for the reply. If none comes, because the caller is
 * killed or the link goes down, we cannot know what the host did: the client
 * is then gone, and keeps its memory until it is closed.
 */
int margay_client_call(struct margay_client *client, struct margay_request *req)
{
	int err;

	lockdep_assert_held(&client->mutex);

	req->header.client = cpu_to_le32(client->id);
	margay_link_send(client->device, client->epoch, req);
	if (wait_for_completion_killable(&req->done))
		err = -EINTR;
	else
		err = margay_request_result(req);
	if (err == -EINTR || err == -ENODEV)
		fail(client);
	return err;
}

static void close_client(struct work_struct *work)
{
	struct margay_client *client = container_of(work, struct margay_client, close_work);
	struct margay_request *req = client->close_request;

	if (client->id) {
		req->header.client = cpu_to_le32(client->id);
		margay_link_send(client->device, client->epoch, req);
		/* Interruptible, since a worker stuck in its driver is no hung task of ours. */
		while (wait_for_completion_interruptible(&req->done))
			;
		if (margay_request_result(req))
			margay_link_down(client->device, client->epoch);
		xa_erase_irq(&client->device->clients, client->id);
	}
	margay_regions_free(client);
	complete_all(&client->closed);
	kref_put(&client->ref, client_free);
}

/* Only once no thread of the owner can be in a call. */
static void start_closing(struct margay_client *client)
{
	if (atomic_xchg(&client->closing, 1))
		return;
	kref_get(&client->ref);
	queue_work(margay_wq, &client->close_work);
}

/* A forked child can keep the file open long after its owner has died. */
void margay_clients_close_orphans(struct margay_device *device)
{
	struct margay_client *client;
	unsigned long id;

	xa_lock_irq(&device->clients);
	xa_for_each(&device->clients, id, client)
		if (!atomic_read(&client->mm->mm_users))
			start_closing(client);
	xa_unlock_irq(&device->clients);
}

void margay_clients_fail(struct margay_device *device)
{
	struct margay_client *client;
	unsigned long id;

	xa_lock_irq(&device->clients);
	xa_for_each(&device->clients, id, client)
		fail(client);
	xa_unlock_irq(&device->clients);
}

/* Delivers one of the backend's events. Interrupts are off. */
void margay_clients_notify(struct margay_device *device, u32 id, u32 queue)
{
	struct margay_client *client;

	xa_lock(&device->clients);
	client = xa_load(&device->clients, id);
	if (client && queue == VIRTIO_MARGAY_EVENT_GONE) {
		fail(client);
	} else if (client && queue < VIRTIO_MARGAY_MAX_QUEUES) {
		atomic_set_release(&client->queues[queue].woken, 1);
		wake_up_all(&client->queues[queue].sleepers);
	}
	xa_unlock(&device->clients);
}

/* One attempt at MARGAY_IOC_HELLO. Sets @lost if the link went down under it. */
static int try_hello(struct margay_client *client, struct margay_hello *args, bool *lost)
{
	struct margay_device *device = client->device;
	struct margay_request *req;
	u32 text_len = 0;
	int err;

	*lost = false;
	req = margay_request_new(VIRTIO_MARGAY_OP_OPEN, args->message_len, VIRTIO_MARGAY_MAX_TEXT);
	if (!req)
		return -ENOMEM;
	err = -EFAULT;
	if (args->message_len && copy_from_user(margay_request_payload(req, 0),
						u64_to_user_ptr(args->message), args->message_len))
		goto put;
	err = margay_link_up(device, &client->epoch);
	if (err)
		goto put;
	if (!client->id) {
		err = xa_alloc_cyclic_irq(&device->clients, &client->id, client, xa_limit_31b,
					  &device->next_client, GFP_KERNEL);
		if (err < 0)
			goto put;
	}

	WRITE_ONCE(client->gone, false);
	err = margay_client_call(client, req);
	if (err != -EINTR && req->answered)
		text_len = min3(le32_to_cpu(req->reply->text_len), args->reply_len,
				(u32)VIRTIO_MARGAY_MAX_TEXT);
	if (!err)
		client->granule = le64_to_cpu(req->reply->value) == SZ_2M ? SZ_2M : PAGE_SIZE;
	*lost = err == -ENODEV && !req->answered;
	if (!*lost)
		args->reply_len = text_len;
	if (copy_to_user(u64_to_user_ptr(args->reply), req->reply + 1, text_len))
		err = -EFAULT;
	margay_request_put(req);
	return *lost ? -ETIMEDOUT : err;

put:
	args->reply_len = 0;
	margay_request_put(req);
	return err;
}

static long hello(struct margay_client *client, struct margay_hello __user *arg)
{
	bool was_up = READ_ONCE(client->device->epoch);
	struct margay_hello args;
	bool lost;
	int err;

	if (copy_from_user(&args, arg, sizeof(args)))
		return -EFAULT;
	if (client->id || args.message_len > VIRTIO_MARGAY_MAX_TEXT)
		return -EINVAL;

	err = try_hello(client, &args, &lost);
	/* The backend may just have been replaced, and a fresh link would reach it. */
	if (lost && was_up)
		err = try_hello(client, &args, &lost);
	if (err)
		fail(client);
	if (put_user(lost ? 0 : args.reply_len, &arg->reply_len))
		return -EFAULT;
	return err;
}

static long open_queue(struct margay_client *client, u64 __user *arg)
{
	struct margay_request *req;
	u32 number = 0;
	u64 address;
	int err;

	if (get_user(address, arg))
		return -EFAULT;
	if (!address)
		return -EINVAL;
	while (client->queues[number].address)
		if (++number == VIRTIO_MARGAY_MAX_QUEUES)
			return -EDQUOT;

	req = margay_request_new(VIRTIO_MARGAY_OP_OPEN_QUEUE, 0, 0);
	if (!req)
		return -ENOMEM;
	req->header.object = cpu_to_le32(number);
	req->header.address = cpu_to_le64(address);
	atomic_set(&client->queues[number].woken, 0);
	WRITE_ONCE(client->queues[number].address, address);
	err = margay_client_call(client, req);
	margay_request_put(req);
	if (err)
		WRITE_ONCE(client->queues[number].address, 0);
	return err ?: (long)number;
}

void margay_client_close_queues(struct margay_client *client, u64 address, u64 len)
{
	int i;

	for (i = 0; i < VIRTIO_MARGAY_MAX_QUEUES; i++) {
		struct margay_queue *queue = &client->queues[i];

		if (queue->address && queue->address - address < len) {
			WRITE_ONCE(queue->address, 0);
			wake_up_all(&queue->sleepers);
		}
	}
}

static int queue_state(struct margay_client *client, struct margay_queue *queue)
{
	if (READ_ONCE(client->gone))
		return -ENODEV;
	return READ_ONCE(queue->address) ? 0 : -EINVAL;
}

static long ring_or_wait(struct margay_client *client, unsigned int cmd, unsigned long number)
{
	struct margay_queue *queue;
	int err = 0;

	if (number >= VIRTIO_MARGAY_MAX_QUEUES)
		return -EINVAL;
	queue = &client->queues[array_index_nospec(number, VIRTIO_MARGAY_MAX_QUEUES)];

	if (cmd == MARGAY_IOC_RING)
		return queue_state(client, queue) ?: margay_link_ring(client, number);
	return wait_event_interruptible(queue->sleepers, atomic_xchg(&queue->woken, 0) ||
					(err = queue_state(client, queue))) ?: err;
}

static long change_memory(struct margay_client *client, unsigned int cmd, void __user *arg)
{
	struct margay_range range;

	if (copy_from_user(&range, arg, sizeof(range)))
		return -EFAULT;
	if (!range.len || !PAGE_ALIGNED(range.address | range.len | range.source) ||
	    range.len > U64_MAX - range.address || (range.source && cmd != MARGAY_IOC_LEND))
		return -EINVAL;

	if (cmd == MARGAY_IOC_SHARE)
		return margay_region_share(client, &range);
	if (cmd == MARGAY_IOC_LEND)
		return margay_region_lend(client, &range);
	return margay_region_release(client, &range);
}

static long ask_host(struct margay_client *client, unsigned int cmd, void __user *arg)
{
	if (cmd == MARGAY_IOC_HELLO)
		return hello(client, arg);
	if (READ_ONCE(client->gone))
		return -ENODEV;
	if (!client->id)
		return -ENOTCONN;

	switch (cmd) {
	case MARGAY_IOC_SHARE:
	case MARGAY_IOC_LEND:
	case MARGAY_IOC_RELEASE:
		return change_memory(client, cmd, arg);
	case MARGAY_IOC_OPEN_QUEUE:
		return open_queue(client, arg);
	case MARGAY_IOC_EXPORT:
		return margay_descriptor_export(client, arg);
	case MARGAY_IOC_IMPORT:
		return margay_descriptor_import(client, arg);
	case MARGAY_IOC_GRANULE:
		return client->granule;
	default:
		return -ENOTTY;
	}
}

static long margay_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct margay_client *client = file->private_data;
	long ret;

	if (current->mm != client->mm)
		return -EPERM;
	if (cmd == MARGAY_IOC_VERSION)
		return MARGAY_IOCTL_VERSION;
	if (cmd == MARGAY_IOC_RING || cmd == MARGAY_IOC_WAIT)
		return ring_or_wait(client, cmd, arg);

	if (mutex_lock_interruptible(&client->mutex))
		return -ERESTARTSYS;
	ret = ask_host(client, cmd, (void __user *)arg);
	mutex_unlock(&client->mutex);
	return ret;
}

static int margay_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct margay_client *client = file->private_data;

	if (vma->vm_mm != client->mm)
		return -EPERM;
	return margay_region_mmap(client, vma);
}

static int margay_open(struct inode *inode, struct file *file)
{
	struct margay_device *device = container_of(file->private_data, struct margay_device, misc);
	struct margay_client *client;
	int i;

	if (!current->mm)
		return -EPERM;
	client = kvzalloc(sizeof(*client), GFP_KERNEL_ACCOUNT);
	if (!client)
		return -ENOMEM;
	client->close_request = margay_request_new(VIRTIO_MARGAY_OP_CLOSE, 0, 0);
	if (!client->close_request) {
		kvfree(client);
		return -ENOMEM;
	}

	kref_init(&client->ref);
	/* misc_open() holds off misc_deregister(), so the device is still there. */
	kref_get(&device->ref);
	client->device = device;
	client->granule = PAGE_SIZE;
	mmgrab(current->mm);
	client->mm = current->mm;
	mutex_init(&client->mutex);
	xa_init(&client->regions);
	INIT_WORK(&client->close_work, close_client);
	init_completion(&client->closed);
	for (i = 0; i < VIRTIO_MARGAY_MAX_QUEUES; i++)
		init_waitqueue_head(&client->queues[i].sleepers);

	file->private_data = client;
	return nonseekable_open(inode, file);
}

static int margay_release(struct inode *inode, struct file *file)
{
	struct margay_client *client = file->private_data;

	start_closing(client);
	wait_for_completion_killable_timeout(&client->closed, CLOSE_PATIENCE);
	kref_put(&client->ref, client_free);
	return 0;
}

const struct file_operations margay_client_fops = {
	.owner = THIS_MODULE,
	.open = margay_open,
	.release = margay_release,
	.unlocked_ioctl = margay_ioctl,
	.mmap = margay_mmap,
};
