/*
 * Runs inside a host, as `lab-journal`:
 *
 *     lab-journal stamp PATH    fills a disk with blocks that no write has reached
 *     lab-journal audit PATH    prints the highest write, then a line for each bad block
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "journal.h"

enum { BATCH = 256, MAX_COMPLAINTS = 10 };

static struct block batch[BATCH] __attribute__((aligned(BLOCK)));

static ssize_t batch_bytes(uint64_t first, uint64_t blocks)
{
	return (blocks - first < BATCH ? blocks - first : BATCH) * BLOCK;
}

static void stamp(int disk, uint64_t blocks)
{
	for (uint64_t first = 0; first < blocks; first += BATCH) {
		ssize_t size = batch_bytes(first, blocks);

		for (int i = 0; i < size / BLOCK; i++)
			fill_block(&batch[i], first + i, 0);
		if (pwrite(disk, batch, size, first * BLOCK) != size)
			err(1, "writing from block %lu", first);
	}
	if (fdatasync(disk))
		err(1, "flushing");
}

static void audit(int disk, uint64_t blocks)
{
	struct {
		uint64_t index, number, expected;
		int intact;
	} *found = calloc(blocks, sizeof *found);
	uint64_t highest = 0;

	for (uint64_t first = 0; first < blocks; first += BATCH) {
		ssize_t size = batch_bytes(first, blocks);

		if (pread(disk, batch, size, first * BLOCK) != size)
			err(1, "reading from block %lu", first);
		for (uint64_t i = 0, at = first; at < first + size / BLOCK; i++, at++) {
			found[at].index = batch[i].index;
			found[at].number = batch[i].number;
			found[at].intact = is_intact(&batch[i]);
			if (found[at].intact && found[at].index == at && found[at].number > highest)
				highest = found[at].number;
		}
	}
	for (uint64_t number = highest; number && highest - number < blocks; number--)
		found[place(number, blocks)].expected = number;
	printf("%lu\n", highest);
	for (uint64_t at = 0, complaints = 0; at < blocks && complaints < MAX_COMPLAINTS; at++) {
		if (!found[at].intact)
			printf("block %lu has a bad checksum\n", at);
		else if (found[at].index != at)
			printf("block %lu has the index %lu\n", at, found[at].index);
		else if (found[at].number != found[at].expected)
			printf("block %lu holds write %lu, not %lu\n", at, found[at].number,
			       found[at].expected);
		else
			continue;
		complaints++;
	}
}

int main(int argc, char **argv)
{
	int stamping = argc == 3 && !strcmp(argv[1], "stamp"), disk;
	off_t size;

	if (!stamping && (argc != 3 || strcmp(argv[1], "audit")))
		errx(2, "usage: lab-journal stamp|audit PATH");
	if ((disk = open(argv[2], (stamping ? O_WRONLY : O_RDONLY) | O_DIRECT)) < 0)
		err(1, "%s", argv[2]);
	if ((size = lseek(disk, 0, SEEK_END)) < BLOCK)
		errx(1, "%s has no room for a block", argv[2]);
	(stamping ? stamp : audit)(disk, size / BLOCK);
	return 0;
}
