// SPDX-License-Identifier: GPL-2.0-only
/* The module, and the life of a device. */

#include <linux/idr.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/virtio_config.h>

#include "margay.h"

struct workqueue_struct *margay_wq;

static DEFINE_IDA(device_numbers);

static void device_free(struct kref *ref)
{
	struct margay_device *device = container_of(ref, struct margay_device, ref);

	xa_destroy(&device->clients);
	kfree(device);
}

void margay_device_put(struct margay_device *device)
{
	kref_put(&device->ref, device_free);
}

static ssize_t pinned_bytes_show(struct device *dev, struct device_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%llu\n", margay_pinned_bytes());
}
static DEVICE_ATTR_RO(pinned_bytes);

static struct attribute *margay_attrs[] = {
	&dev_attr_pinned_bytes.attr,
	NULL
};
ATTRIBUTE_GROUPS(margay);

static int margay_probe(struct virtio_device *vdev)
{
	struct margay_device *device;
	u64 epoch;
	int err;

	if (!margay_has_magic(vdev))
		return -ENODEV;
	if (virtio_has_feature(vdev, VIRTIO_F_ACCESS_PLATFORM)) {
		dev_err(&vdev->dev, "needs physical addresses: attach it without iommu_platform\n");
		return -EOPNOTSUPP;
	}

	device = kzalloc(sizeof(*device), GFP_KERNEL);
	if (!device)
		return -ENOMEM;
	kref_init(&device->ref);
	xa_init_flags(&device->clients, XA_FLAGS_ALLOC1 | XA_FLAGS_LOCK_IRQ);
	device->vdev = vdev;
	vdev->priv = device;
	margay_link_init(device);

	err = ida_alloc(&device_numbers, GFP_KERNEL);
	if (err < 0)
		goto put;
	device->index = err;

	/* At once, so that the backend ends the workers of the last boot. */
	err = margay_link_up(device, &epoch);
	if (err)
		goto remove_link;

	snprintf(device->name, sizeof(device->name), "margay%d", device->index);
	device->misc = (struct miscdevice) {
		.minor = MISC_DYNAMIC_MINOR,
		.name = device->name,
		.fops = &margay_client_fops,
		.parent = &vdev->dev,
		.groups = margay_groups,
		.mode = 0666,
	};
	err = misc_register(&device->misc);
	if (err)
		goto remove_link;
	return 0;

remove_link:
	margay_link_remove(device);
	ida_free(&device_numbers, device->index);
put:
	margay_device_put(device);
	return err;
}

static void margay_remove(struct virtio_device *vdev)
{
	struct margay_device *device = vdev->priv;

	misc_deregister(&device->misc);
	margay_link_remove(device);
	ida_free(&device_numbers, device->index);
	margay_device_put(device);
}

/* Suspending resets the device, which ends its clients. The next hello restarts it. */
static int __maybe_unused margay_freeze(struct virtio_device *vdev)
{
	struct margay_device *device = vdev->priv;

	margay_link_down(device, READ_ONCE(device->epoch));
	return 0;
}

static const struct virtio_device_id margay_ids[] = {
	{ VIRTIO_ID_MARGAY, VIRTIO_DEV_ANY_ID },
	{ }
};
MODULE_DEVICE_TABLE(virtio, margay_ids);

static struct virtio_driver margay_driver = {
	.driver.name = KBUILD_MODNAME,
	.driver.owner = THIS_MODULE,
	.id_table = margay_ids,
	.probe = margay_probe,
	.remove = margay_remove,
#ifdef CONFIG_PM_SLEEP
	.freeze = margay_freeze,
#endif
};

static int __init margay_init(void)
{
	int err;

	margay_wq = alloc_workqueue(KBUILD_MODNAME, WQ_UNBOUND, 0);
	if (!margay_wq)
		return -ENOMEM;
	err = register_virtio_driver(&margay_driver);
	if (err)
		goto destroy_wq;
	err = margay_claim_start(&margay_driver);
	if (err)
		goto unregister;
	return 0;

unregister:
	unregister_virtio_driver(&margay_driver);
destroy_wq:
	destroy_workqueue(margay_wq);
	return err;
}
module_init(margay_init);

static void __exit margay_exit(void)
{
	margay_claim_stop(&margay_driver);
	unregister_virtio_driver(&margay_driver);
	destroy_workqueue(margay_wq);
}
module_exit(margay_exit);

/* Has udev load us wherever there is a block device that could be ours. */
MODULE_ALIAS("virtio:d00000002v*");
MODULE_DESCRIPTION("Guest driver for Margay's paravirtual CUDA device");
MODULE_LICENSE("GPL");
