/* The layout of a journal: numbered writes, spread over a disk, each of which can be checked. */
#include <stddef.h>
#include <stdint.h>

enum { BLOCK = 4096, PAYLOAD_WORDS = BLOCK / 8 - 4 };
#define JOURNAL_MAGIC 0x4c4e524a2d42414cULL

/* `number` is zero until a write has reached the block. */
struct block {
	uint64_t magic, index, number, payload[PAYLOAD_WORDS], checksum;
};

/* The CRC-32 of all but the last word, a word at a time, since an emulated CPU has to do it. */
static uint32_t checksum(const struct block *block)
{
	static uint32_t table[8][256];
	const unsigned char *bytes = (const unsigned char *)block;
	uint64_t crc = 0xffffffff, word;

	if (!table[0][1])
		for (int byte = 0; byte < 256; byte++) {
			uint32_t value = byte;

			for (int bit = 0; bit < 64; bit++) {
				value = value >> 1 ^ (value & 1 ? 0xedb88320 : 0);
				table[bit / 8][byte] = value;
			}
		}
	for (size_t at = 0; at < offsetof(struct block, checksum); at += 8) {
		__builtin_memcpy(&word, bytes + at, 8);
		word ^= crc;
		crc = table[7][word & 255] ^ table[6][word >> 8 & 255] ^ table[5][word >> 16 & 255] ^
		      table[4][word >> 24 & 255] ^ table[3][word >> 32 & 255] ^
		      table[2][word >> 40 & 255] ^ table[1][word >> 48 & 255] ^ table[0][word >> 56];
	}
	return ~crc;
}

static void fill_block(struct block *block, uint64_t index, uint64_t number)
{
	uint64_t word = index << 32 ^ number;

	block->magic = JOURNAL_MAGIC;
	block->index = index;
	block->number = number;
	for (int i = 0; i < PAYLOAD_WORDS; i++)
		block->payload[i] = word = word * 6364136223846793005 + 1442695040888963407;
	block->checksum = checksum(block);
}

static int is_intact(const struct block *block)
{
	return block->magic == JOURNAL_MAGIC && block->checksum == checksum(block);
}

/* The block for a write. A stride near the golden section spreads any run of writes evenly. */
static uint64_t place(uint64_t number, uint64_t blocks)
{
	for (uint64_t stride = blocks * 618 / 1000;; stride++) {
		uint64_t a = stride, b = blocks, rest;

		while (b) {
			rest = a % b;
			a = b;
			b = rest;
		}
		if (a == 1)
			return number % blocks * stride % blocks;
	}
}
