/* Shared between a guest's agent and the workers, which are one process group for each device. */
#pragma once
#include <sys/types.h>

enum { SLOWEST_MS = 8191 };

struct device {
	char name[16];
	pid_t worker;
	int journalling;
	_Atomic unsigned long requests, bytes, errors, longest_ms;
	/* The journal's last write, which outlasts other workloads. */
	unsigned long journalled;
	/* How many requests took each number of milliseconds, in a workload of depth 1. */
	unsigned took[SLOWEST_MS + 1];
};
