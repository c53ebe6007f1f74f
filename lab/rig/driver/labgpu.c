// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
/*
 * Makes a PCI device the parent of mdevs, for the lab's guest. As on a real card, two types
 * share its memory, and it carries one size at a time. Each mdev is a PCI function with nothing
 * but a config header, which is enough for QEMU to start with it.
 */
#include <linux/delay.h>
#include <linux/mdev.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/uaccess.h>
#include <linux/vfio.h>

#define MEMORY_MIB 4096
#define TYPES 2

static bool hang;
module_param(hang, bool, 0644);
MODULE_PARM_DESC(hang, "Block reads of available_instances, as a dead card's driver does");

struct profile {
	struct mdev_type type;
	struct card *card;
	unsigned int mib;
	atomic_t made;
};

struct card {
	struct mdev_parent parent;
	struct profile profiles[TYPES];
	struct mdev_type *types[TYPES];
};

struct slice {
	struct vfio_device device;
};

static struct profile *profile_of(struct mdev_type *type)
{
	return container_of(type, struct profile, type);
}

static unsigned int room_for(struct profile *wanted)
{
	for (int i = 0; i < TYPES; i++) {
		struct profile *other = &wanted->card->profiles[i];

		if (other != wanted && atomic_read(&other->made))
			return 0;
	}
	return MEMORY_MIB / wanted->mib - atomic_read(&wanted->made);
}

static unsigned int available(struct mdev_type *type)
{
	while (READ_ONCE(hang))
		msleep(100);
	return room_for(profile_of(type));
}

static ssize_t describe(struct mdev_type *type, char *text)
{
	unsigned int mib = profile_of(type)->mib;

	return sysfs_emit(text, "framebuffer=%uM, max_instance=%u\n", mib, MEMORY_MIB / mib);
}

static ssize_t read_config(struct vfio_device *device, char __user *to, size_t size, loff_t *at)
{
	u8 header[PCI_CFG_SPACE_SIZE] = {
		[PCI_VENDOR_ID] = 0x36, 0x1b,
		[PCI_DEVICE_ID] = 0xff, 0x00,
		[PCI_CLASS_DEVICE] = 0x02, 0x03,
	};

	return simple_read_from_buffer(to, size, at, header, sizeof(header));
}

static ssize_t ignore_write(struct vfio_device *device, const char __user *from, size_t size,
			    loff_t *at)
{
	return size;
}

static long answer(struct vfio_device *device, unsigned int request, unsigned long argument)
{
	void __user *user = (void __user *)argument;
	union {
		struct vfio_device_info device;
		struct vfio_region_info region;
		struct vfio_irq_info irq;
	} info;
	size_t size;

	if (request == VFIO_DEVICE_GET_INFO)
		size = offsetofend(struct vfio_device_info, num_irqs);
	else if (request == VFIO_DEVICE_GET_REGION_INFO)
		size = sizeof(info.region);
	else if (request == VFIO_DEVICE_GET_IRQ_INFO)
		size = sizeof(info.irq);
	else
		return -ENOTTY;
	if (copy_from_user(&info, user, size))
		return -EFAULT;

	if (request == VFIO_DEVICE_GET_INFO) {
		info.device.flags = VFIO_DEVICE_FLAGS_PCI;
		info.device.num_regions = VFIO_PCI_NUM_REGIONS;
		info.device.num_irqs = VFIO_PCI_NUM_IRQS;
	} else if (request == VFIO_DEVICE_GET_REGION_INFO) {
		bool is_config = info.region.index == VFIO_PCI_CONFIG_REGION_INDEX;

		info.region.flags = is_config ? VFIO_REGION_INFO_FLAG_READ : 0;
		info.region.size = is_config ? PCI_CFG_SPACE_SIZE : 0;
		info.region.offset = 0;
	} else {
		info.irq.flags = 0;
		info.irq.count = 0;
	}
	return copy_to_user(user, &info, size) ? -EFAULT : 0;
}

static const struct vfio_device_ops slice_ops = {
	.name = "labgpu",
	.read = read_config,
	.write = ignore_write,
	.ioctl = answer,
	.bind_iommufd = vfio_iommufd_emulated_bind,
	.unbind_iommufd = vfio_iommufd_emulated_unbind,
	.attach_ioas = vfio_iommufd_emulated_attach_ioas,
	.detach_ioas = vfio_iommufd_emulated_detach_ioas,
};

static int add_slice(struct mdev_device *mdev)
{
	struct profile *profile = profile_of(mdev->type);
	struct slice *slice;
	int error;

	if (!room_for(profile))
		return -ENOSPC;
	slice = vfio_alloc_device(slice, device, &mdev->dev, &slice_ops);
	if (IS_ERR(slice))
		return PTR_ERR(slice);
	error = vfio_register_emulated_iommu_dev(&slice->device);
	if (error) {
		vfio_put_device(&slice->device);
		return error;
	}
	dev_set_drvdata(&mdev->dev, slice);
	atomic_inc(&profile->made);
	return 0;
}

static void remove_slice(struct mdev_device *mdev)
{
	struct slice *slice = dev_get_drvdata(&mdev->dev);

	vfio_unregister_group_dev(&slice->device);
	vfio_put_device(&slice->device);
	atomic_dec(&profile_of(mdev->type)->made);
}

static struct mdev_driver slice_driver = {
	.device_api = VFIO_DEVICE_API_PCI_STRING,
	.probe = add_slice,
	.remove = remove_slice,
	.get_available = available,
	.show_description = describe,
	.driver = { .name = "labgpu-slice", .owner = THIS_MODULE },
};

static int add_card(struct pci_dev *pci, const struct pci_device_id *id)
{
	static const char *const ids[TYPES] = { "1", "2" };
	static const char *const names[TYPES] = { "LAB-1Q", "LAB-2Q" };
	struct card *card = devm_kzalloc(&pci->dev, sizeof(*card), GFP_KERNEL);

	if (!card)
		return -ENOMEM;
	for (int i = 0; i < TYPES; i++) {
		struct profile *profile = &card->profiles[i];

		profile->card = card;
		profile->mib = 1024 << i;
		profile->type.sysfs_name = ids[i];
		profile->type.pretty_name = names[i];
		card->types[i] = &profile->type;
	}
	pci_set_drvdata(pci, card);
	return mdev_register_parent(&card->parent, &pci->dev, &slice_driver, card->types, TYPES);
}

static void remove_card(struct pci_dev *pci)
{
	struct card *card = pci_get_drvdata(pci);

	mdev_unregister_parent(&card->parent);
}

/* QEMU's ati-vga. */
static const struct pci_device_id cards[] = { { PCI_DEVICE(0x1002, 0x5046) }, {} };
MODULE_DEVICE_TABLE(pci, cards);

static struct pci_driver card_driver = {
	.name = "labgpu",
	.id_table = cards,
	.probe = add_card,
	.remove = remove_card,
};

static int __init load(void)
{
	int error = mdev_register_driver(&slice_driver);

	return error ? error : pci_register_driver(&card_driver);
}
module_init(load);

MODULE_DESCRIPTION("An mdev parent for tests");
MODULE_LICENSE("GPL");
