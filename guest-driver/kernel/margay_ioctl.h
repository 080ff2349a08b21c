/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
/*
 * The interface of /dev/margayN.
 *
 * An open file is one client, and belongs to the address space that opened it:
 * any other gets EPERM. Once the client's worker, the backend or the device is
 * gone, calls fail with ENODEV. Addresses and lengths are multiples of the
 * page size.
 */
#ifndef _UAPI_MARGAY_IOCTL_H
#define _UAPI_MARGAY_IOCTL_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* Changes only if a call below changes its meaning; new calls get new numbers. */
#define MARGAY_IOCTL_VERSION 1

/**
 * struct margay_hello - start a worker and exchange greetings with it
 * @message: address of the client's greeting
 * @reply: address of room for the worker's, or for the host's reason to refuse
 * @message_len: at most 4096
 * @reply_len: in, the room at @reply; out, the bytes written there
 */
struct margay_hello {
	__u64 message;
	__u64 reply;
	__u32 message_len;
	__u32 reply_len;
};

/**
 * struct margay_range - memory in the worker
 * @address: where it is in the worker
 * @len: its size
 * @source: for MARGAY_IOC_LEND, where it is in the caller; otherwise 0
 */
struct margay_range {
	__u64 address;
	__u64 len;
	__u64 source;
};

/**
 * struct margay_transfer - one of the driver's shareable descriptors
 * @ticket: the worker's name for it
 * @fd: the caller's
 * @reserved: 0
 */
struct margay_transfer {
	__u64 ticket;
	__s32 fd;
	__u32 reserved;
};

#define MARGAY_IOC_TYPE 0xCA

/* Returns MARGAY_IOCTL_VERSION. */
#define MARGAY_IOC_VERSION	_IO(MARGAY_IOC_TYPE, 0x40)
#define MARGAY_IOC_HELLO	_IOWR(MARGAY_IOC_TYPE, 0x41, struct margay_hello)
/* Gives the worker zeroed memory, which mmap() then finds at offset @address. */
#define MARGAY_IOC_SHARE	_IOW(MARGAY_IOC_TYPE, 0x42, struct margay_range)
/* Pins writable pages of the caller and maps them in the worker. */
#define MARGAY_IOC_LEND		_IOW(MARGAY_IOC_TYPE, 0x43, struct margay_range)
/* Undoes one SHARE or LEND, and closes the queues in that memory. */
#define MARGAY_IOC_RELEASE	_IOW(MARGAY_IOC_TYPE, 0x44, struct margay_range)
/* Has the worker serve the command queue at an address. Returns its number. */
#define MARGAY_IOC_OPEN_QUEUE	_IOW(MARGAY_IOC_TYPE, 0x45, __u64)
/* Wakes the worker's thread. The argument is a queue's number. */
#define MARGAY_IOC_RING		_IO(MARGAY_IOC_TYPE, 0x46)
/* Sleeps unless the worker sent a wake-up since the last WAIT on this queue. */
#define MARGAY_IOC_WAIT		_IO(MARGAY_IOC_TYPE, 0x47)
/* Returns a new close-on-exec descriptor for @ticket. */
#define MARGAY_IOC_EXPORT	_IOW(MARGAY_IOC_TYPE, 0x48, struct margay_transfer)
/* Sets @ticket from an @fd that any client of this device exported. */
#define MARGAY_IOC_IMPORT	_IOWR(MARGAY_IOC_TYPE, 0x49, struct margay_transfer)
/*
 * Returns the size of the host's pages behind guest RAM. Memory that is shared
 * must start and end at multiples of it.
 */
#define MARGAY_IOC_GRANULE	_IO(MARGAY_IOC_TYPE, 0x4a)

#endif /* _UAPI_MARGAY_IOCTL_H */
