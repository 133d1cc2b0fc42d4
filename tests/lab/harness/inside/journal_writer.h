/* A guest's `journal` workload. */
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "device.h"
#include "journal.h"

enum { FLUSH_EVERY = 8, PERIOD_MS = 50 };

static unsigned long milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* The number in the block to which a write goes, or zero. */
static uint64_t number_at(int disk, struct block *block, uint64_t number, uint64_t blocks)
{
	uint64_t index = place(number, blocks);

	if (pread(disk, block, BLOCK, index * BLOCK) != BLOCK)
		return 0;
	return is_intact(block) && block->index == index ? block->number : 0;
}

/* Write 1's block holds the first write of the last lap, whose end a bisection finds. */
static uint64_t last_on_disk(int disk, struct block *block, uint64_t blocks)
{
	uint64_t present = number_at(disk, block, 1, blocks), absent = present + blocks;

	while (present && absent - present > 1) {
		uint64_t middle = (present + absent) / 2;

		if (number_at(disk, block, middle, blocks) == middle)
			present = middle;
		else
			absent = middle;
	}
	return present;
}

/* SIGTERM ends it between two writes, so that the counters then agree with the disk. */
static void write_journal(struct device *device, int disk)
{
	struct block *block = aligned_alloc(BLOCK, BLOCK);
	uint64_t blocks = lseek(disk, 0, SEEK_END) / BLOCK;
	sigset_t stop;

	sigemptyset(&stop);
	sigaddset(&stop, SIGTERM);
	/* Only once in a boot: believing the disk later on would hide a loss of the last writes. */
	if (!device->journalled && (device->journalled = last_on_disk(disk, block, blocks)))
		device->errors += !!fdatasync(disk);
	device->requests = device->journalled;
	for (;;) {
		uint64_t number = device->journalled + 1, index = place(number, blocks);
		unsigned long start, elapsed;

		fill_block(block, index, number);
		sigprocmask(SIG_BLOCK, &stop, NULL);
		start = milliseconds();
		/* A failed write is repeated, so that the journal has no gap. */
		if (pwrite(disk, block, BLOCK, index * BLOCK) != BLOCK ||
		    (number % FLUSH_EVERY == 0 && fdatasync(disk))) {
			device->errors++;
		} else {
			device->requests = device->journalled = number;
			device->bytes += BLOCK;
		}
		elapsed = milliseconds() - start;
		if (elapsed > device->longest_ms)
			device->longest_ms = elapsed;
		sigprocmask(SIG_UNBLOCK, &stop, NULL);
		if (elapsed < PERIOD_MS)
			usleep((PERIOD_MS - elapsed) * 1000);
	}
}
