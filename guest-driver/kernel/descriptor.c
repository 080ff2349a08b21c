// SPDX-License-Identifier: GPL-2.0-only
/*
 * A driver's shareable descriptors stay in the backend. What a guest process
 * gets, and can pass to another, is a file that stands for one.
 */

#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "margay.h"

/**
 * struct descriptor - an exported descriptor
 * @device: whose backend holds the real one
 * @epoch: the run of the link in which @id means it
 * @id: its name to the backend
 * @forget: allocated early, since closing must not fail
 */
struct descriptor {
	struct margay_device *device;
	u64 epoch;
	u32 id;
	struct margay_request *forget;
};

static void descriptor_free(struct descriptor *descriptor)
{
	margay_request_put(descriptor->forget);
	margay_device_put(descriptor->device);
	kfree(descriptor);
}

static struct descriptor *descriptor_new(struct margay_client *client)
{
	struct descriptor *descriptor = kzalloc(sizeof(*descriptor), GFP_KERNEL_ACCOUNT);

	if (!descriptor)
		return NULL;
	descriptor->forget = margay_request_new(VIRTIO_MARGAY_OP_FORGET, 0, 0);
	if (!descriptor->forget) {
		kfree(descriptor);
		return NULL;
	}
	kref_get(&client->device->ref);
	descriptor->device = client->device;
	descriptor->epoch = client->epoch;
	descriptor->id = atomic_inc_return(&client->device->last_descriptor);
	descriptor->forget->header.object = cpu_to_le32(descriptor->id);
	return descriptor;
}

static void descriptor_forget(struct descriptor *descriptor)
{
	margay_link_send(descriptor->device, descriptor->epoch, descriptor->forget);
	descriptor_free(descriptor);
}

static int descriptor_release(struct inode *inode, struct file *file)
{
	descriptor_forget(file->private_data);
	return 0;
}

static const struct file_operations descriptor_fops = {
	.owner = THIS_MODULE,
	.release = descriptor_release,
};

/* Sends EXPORT or IMPORT. Both take a ticket and return one; each ignores one of the two. */
static int transfer(struct margay_client *client, u32 op, u32 id, u64 *ticket)
{
	struct margay_request *req = margay_request_new(op, 0, 0);
	int err;

	if (!req)
		return -ENOMEM;
	req->header.object = cpu_to_le32(id);
	req->header.value = cpu_to_le64(*ticket);
	err = margay_client_call(client, req);
	if (!err)
		*ticket = le64_to_cpu(req->reply->value);
	margay_request_put(req);
	return err;
}

static int read_args(struct margay_transfer *args, struct margay_transfer __user *arg)
{
	if (copy_from_user(args, arg, sizeof(*args)))
		return -EFAULT;
	return args->reserved ? -EINVAL : 0;
}

long margay_descriptor_export(struct margay_client *client, struct margay_transfer __user *arg)
{
	struct descriptor *descriptor;
	struct margay_transfer args;
	int ret = read_args(&args, arg);

	if (ret)
		return ret;
	descriptor = descriptor_new(client);
	if (!descriptor)
		return -ENOMEM;

	ret = transfer(client, VIRTIO_MARGAY_OP_EXPORT, descriptor->id, &args.ticket);
	if (ret && ret != -EINTR) {
		descriptor_free(descriptor);
		return ret;
	}
	if (!ret)
		ret = anon_inode_getfd("[margay]", &descriptor_fops, descriptor,
				       O_RDWR | O_CLOEXEC);
	if (ret < 0)
		descriptor_forget(descriptor);
	return ret;
}

long margay_descriptor_import(struct margay_client *client, struct margay_transfer __user *arg)
{
	struct descriptor *descriptor;
	struct margay_transfer args;
	struct file *file;
	int err = read_args(&args, arg);

	if (err)
		return err;
	file = fget(args.fd);
	if (!file)
		return -EBADF;

	descriptor = file->private_data;
	if (file->f_op != &descriptor_fops || descriptor->device != client->device ||
	    descriptor->epoch != client->epoch)
		err = -EINVAL;
	else
		err = transfer(client, VIRTIO_MARGAY_OP_IMPORT, descriptor->id, &args.ticket);
	fput(file);
	return err ?: put_user(args.ticket, &arg->ticket);
}
