// SPDX-License-Identifier: GPL-2.0-only
/*
 * Stock hypervisors have no generic vhost-user device, so ours arrives as a
 * block device with an impossible block size. We give it a device id of its
 * own, after which only this driver matches it.
 *
 * Matching VIRTIO_ID_BLOCK and declining in probe would be shorter, but the
 * virtio core marks a declined device as failed, and that breaks real disks.
 */

#include <linux/virtio_blk.h>
#include <linux/virtio_config.h>

#include "margay.h"

bool margay_has_magic(struct virtio_device *vdev)
{
	__le32 magic;

	virtio_cread_bytes(vdev, VIRTIO_MARGAY_MAGIC_OFFSET, &magic, sizeof(magic));
	return le32_to_cpu(magic) == VIRTIO_MARGAY_MAGIC;
}

static bool is_disguised(struct virtio_device *vdev)
{
	u64 features;

	if (vdev->id.device != VIRTIO_ID_BLOCK)
		return false;

	/* Without the feature, the configuration may end before the field. */
	features = vdev->dev.driver ? vdev->features : vdev->config->get_features(vdev);
	return (features & BIT_ULL(VIRTIO_BLK_F_BLK_SIZE)) && margay_has_magic(vdev);
}

static bool retag(struct device *dev)
{
	struct virtio_device *vdev = dev_to_virtio(dev);
	bool ours;

	/* Keeps us out of the way of a disk that is being probed. */
	device_lock(dev);
	ours = is_disguised(vdev);
	if (ours)
		vdev->id.device = VIRTIO_ID_MARGAY;
	device_unlock(dev);
	return ours;
}

static int claim_existing(struct device *dev, void *unused)
{
	struct virtio_device *vdev = dev_to_virtio(dev);

	if (!retag(dev))
		return 0;

	/* The block driver may have bound it, or tried and left it failed. */
	device_release_driver(dev);
	virtio_reset_device(vdev);
	virtio_add_status(vdev, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	if (device_attach(dev) <= 0)
		dev_warn(dev, "found a Margay device but could not bind it\n");
	return 0;
}

static int claim_added(struct notifier_block *block, unsigned long action, void *dev)
{
	if (action == BUS_NOTIFY_ADD_DEVICE)
		retag(dev);
	return NOTIFY_DONE;
}

static struct notifier_block claim_notifier = {
	.notifier_call = claim_added,
};

int margay_claim_start(struct virtio_driver *driver)
{
	int err = bus_register_notifier(driver->driver.bus, &claim_notifier);

	if (err)
		return err;
	bus_for_each_dev(driver->driver.bus, NULL, NULL, claim_existing);
	return 0;
}

void margay_claim_stop(struct virtio_driver *driver)
{
	bus_unregister_notifier(driver->driver.bus, &claim_notifier);
}
