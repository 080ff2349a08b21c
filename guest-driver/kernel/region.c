// SPDX-License-Identifier: GPL-2.0-only
/*
 * Memory that a worker maps. Physical addresses come only from here, from
 * pages that we allocated or pinned in the caller, so no process can name
 * memory that is not its own.
 */

#include <linux/mm.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/version.h>

#include "margay.h"

/* Each run costs the worker one mapping, of which it can have only so many. */
#define RUN_ORDER	get_order(SZ_2M)
/* Pages pinned between checks for a fatal signal. */
#define PIN_BATCH	4096UL

static unsigned long pin_limit_mib;
module_param(pin_limit_mib, ulong, 0644);
MODULE_PARM_DESC(pin_limit_mib, "MiB that all clients together may pin (default 0: 3/4 of RAM)");

static atomic_long_t pinned_pages;

/**
 * struct region - pages that are consecutive in the worker
 * @ref: held by the client while the host may use them, and by each mapping
 * @lent: the pages are the process's own, pinned; otherwise we allocated them
 * @size: pages charged against the limit
 * @count: pages obtained so far
 * @pages: those pages
 */
struct region {
	struct kref ref;
	bool lent;
	unsigned long size;
	unsigned long count;
	struct page **pages;
};

u64 margay_pinned_bytes(void)
{
	return (u64)atomic_long_read(&pinned_pages) << PAGE_SHIFT;
}

static bool charge(u64 pages)
{
	u64 limit = (u64)READ_ONCE(pin_limit_mib) << (20 - PAGE_SHIFT);
	long old = atomic_long_read(&pinned_pages);

	if (!limit)
		limit = totalram_pages() / 4 * 3;
	do {
		if (old + pages > limit)
			return false;
	} while (!atomic_long_try_cmpxchg(&pinned_pages, &old, old + pages));
	return true;
}

static void region_free(struct kref *ref)
{
	struct region *region = container_of(ref, struct region, ref);
	unsigned long i;

	for (i = 0; i < region->count; i += PIN_BATCH) {
		unsigned long n = min(region->count - i, PIN_BATCH);

		if (region->lent)
			unpin_user_pages_dirty_lock(region->pages + i, n, true);
		else
			release_pages(region->pages + i, n);
		cond_resched();
	}
	atomic_long_sub(region->size, &pinned_pages);
	kvfree(region->pages);
	kfree(region);
}

static void region_put(struct region *region)
{
	kref_put(&region->ref, region_free);
}

static struct region *region_new(u64 len, bool lent)
{
	struct region *region = kzalloc(sizeof(*region), GFP_KERNEL_ACCOUNT);

	if (!region)
		return ERR_PTR(-ENOMEM);
	if (!charge(len >> PAGE_SHIFT)) {
		kfree(region);
		return ERR_PTR(-EDQUOT);
	}
	kref_init(&region->ref);
	region->lent = lent;
	region->size = len >> PAGE_SHIFT;
	region->pages = kvmalloc_array(region->size, sizeof(*region->pages),
				       GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!region->pages) {
		region_put(region);
		return ERR_PTR(-ENOMEM);
	}
	return region;
}

/*
 * Takes the largest blocks that the allocator has, down to order @least, and
 * never wakes the OOM killer.
 */
static int allocate_pages(struct region *region, unsigned int least)
{
	const gfp_t gfp = GFP_HIGHUSER | __GFP_ACCOUNT | __GFP_ZERO | __GFP_NOWARN;
	unsigned int order = RUN_ORDER;

	while (region->count < region->size) {
		struct page *block;
		unsigned long i;

		if (fatal_signal_pending(current))
			return -EINTR;
		order = min_t(unsigned int, order, ilog2(region->size - region->count));
		block = alloc_pages(gfp | (order > least ? __GFP_NORETRY : __GFP_RETRY_MAYFAIL),
				    order);
		if (!block) {
			if (order-- <= least)
				return -ENOMEM;
			continue;
		}
		split_page(block, order);
		for (i = 0; i < 1UL << order; i++)
			region->pages[region->count++] = block + i;
		cond_resched();
	}
	return 0;
}

/* Always for writing: the worker could change a page that its lender may only read. */
static int pin_pages(struct region *region, unsigned long source)
{
	while (region->count < region->size) {
		int pinned;

		if (fatal_signal_pending(current))
			return -EINTR;
		pinned = pin_user_pages_fast(source + (region->count << PAGE_SHIFT),
					     min(region->size - region->count, PIN_BATCH),
					     FOLL_WRITE | FOLL_LONGTERM,
					     region->pages + region->count);
		if (pinned <= 0)
			return pinned ?: -EFAULT;
		region->count += pinned;
		cond_resched();
	}
	return 0;
}

/* The index after the last page of the run that starts at @first. */
static unsigned long run_end(const struct region *region, unsigned long first)
{
	unsigned long pfn = page_to_pfn(region->pages[first]);
	unsigned long end = first + 1;

	while (end < region->count && page_to_pfn(region->pages[end]) == pfn + (end - first))
		end++;
	return end;
}

/* Whether every run is made of whole pages of the host, as lent memory seldom is. */
static bool is_granular(const struct region *region, u32 granule)
{
	unsigned long first, end;

	for (first = 0; first < region->count; first = end) {
		end = run_end(region, first);
		if (!IS_ALIGNED(page_to_pfn(region->pages[first]) | end, granule >> PAGE_SHIFT))
			return false;
	}
	return true;
}

static struct margay_request *map_request(const struct region *region, u64 address)
{
	struct virtio_margay_run *run;
	struct margay_request *req;
	unsigned long first, end;
	size_t runs = 0;

	for (first = 0; first < region->count; first = run_end(region, first))
		if (++runs > VIRTIO_MARGAY_MAX_RUNS)
			return ERR_PTR(-E2BIG);
	req = margay_request_new(VIRTIO_MARGAY_OP_MAP, runs * sizeof(*run), 0);
	if (!req)
		return ERR_PTR(-ENOMEM);

	req->header.address = cpu_to_le64(address);
	for (first = 0, runs = 0; first < region->count; first = end, runs++) {
		end = run_end(region, first);
		run = margay_request_payload(req, runs * sizeof(*run));
		run->address = cpu_to_le64(PFN_PHYS(page_to_pfn(region->pages[first])));
		run->len = cpu_to_le64((u64)(end - first) << PAGE_SHIFT);
	}
	return req;
}

static int map_in_worker(struct margay_client *client, struct region *region, u64 address)
{
	struct margay_request *req = map_request(region, address);
	unsigned long key = address >> PAGE_SHIFT;
	int err;

	if (IS_ERR(req))
		return PTR_ERR(req);
	err = xa_insert(&client->regions, key, region, GFP_KERNEL_ACCOUNT);
	if (err) {
		margay_request_put(req);
		return err == -EBUSY ? -EINVAL : err;
	}

	kref_get(&region->ref);
	err = margay_client_call(client, req);
	margay_request_put(req);
	if (err && !READ_ONCE(client->gone))
		region_put(xa_erase(&client->regions, key));
	return err;
}

static long add_region(struct margay_client *client, const struct margay_range *range, bool lent)
{
	struct region *region = region_new(range->len, lent);
	int err;

	if (IS_ERR(region))
		return PTR_ERR(region);
	if (lent) {
		err = pin_pages(region, range->source);
		if (!err && !is_granular(region, client->granule))
			err = -E2BIG;
	} else {
		err = allocate_pages(region, get_order(client->granule));
	}
	if (!err)
		err = map_in_worker(client, region, range->address);
	region_put(region);
	return err;
}

long margay_region_share(struct margay_client *client, const struct margay_range *range)
{
	return add_region(client, range, false);
}

long margay_region_lend(struct margay_client *client, const struct margay_range *range)
{
	return add_region(client, range, true);
}

long margay_region_release(struct margay_client *client, const struct margay_range *range)
{
	unsigned long key = range->address >> PAGE_SHIFT;
	struct region *region = xa_load(&client->regions, key);
	struct margay_request *req;
	int err;

	if (!region || region->size != range->len >> PAGE_SHIFT)
		return -EINVAL;
	req = margay_request_new(VIRTIO_MARGAY_OP_UNMAP, 0, 0);
	if (!req)
		return -ENOMEM;
	req->header.address = cpu_to_le64(range->address);
	req->header.value = cpu_to_le64(range->len);
	err = margay_client_call(client, req);
	margay_request_put(req);
	if (err)
		return err;

	margay_client_close_queues(client, range->address, range->len);
	region_put(xa_erase(&client->regions, key));
	return 0;
}

/* Only once the host has let go of all of them. */
void margay_regions_free(struct margay_client *client)
{
	struct region *region;
	unsigned long key;

	xa_for_each(&client->regions, key, region)
		region_put(region);
	xa_destroy(&client->regions);
}

/* Mapped pages cannot be reclaimed, so they stay charged until the last munmap(). */
static void mapping_open(struct vm_area_struct *vma)
{
	struct region *region = vma->vm_private_data;

	kref_get(&region->ref);
}

static void mapping_close(struct vm_area_struct *vma)
{
	region_put(vma->vm_private_data);
}

static const struct vm_operations_struct mapping_ops = {
	.open = mapping_open,
	.close = mapping_close,
};

/* Takes no client->mutex, whose holder may be waiting for the mmap lock to pin pages. */
int margay_region_mmap(struct margay_client *client, struct vm_area_struct *vma)
{
	unsigned long count = vma_pages(vma);
	struct region *region;
	int err = -EINVAL;

	xa_lock(&client->regions);
	region = xa_load(&client->regions, vma->vm_pgoff);
	if (region)
		kref_get(&region->ref);
	xa_unlock(&client->regions);
	if (!region)
		return -EINVAL;
	if (region->lent || count != region->count || !(vma->vm_flags & VM_SHARED))
		goto put;

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
	vm_flags_set(vma, VM_DONTCOPY | VM_DONTEXPAND);
#else
	vma->vm_flags |= VM_DONTCOPY | VM_DONTEXPAND;
#endif
	err = vm_insert_pages(vma, vma->vm_start, region->pages, &count);
	if (err)
		goto put;
	vma->vm_private_data = region;
	vma->vm_ops = &mapping_ops;
	return 0;

put:
	region_put(region);
	return err;
}
