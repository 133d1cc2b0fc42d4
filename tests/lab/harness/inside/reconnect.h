/*
 * Makes a Xen disk's frontend close and connect again, for which blkback starts new threads.
 *
 * Unbinding Linux's blkfront is of no use: bound again, it stays closed. So this walks through the
 * frontend's states in xenstore itself, while the kernel's xenwatch thread is kept off the CPU.
 * blkfront never sees the backend close, and blkback takes up the rings where it left them.
 */
#include <fcntl.h>
#include <glob.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { XS_READ = 2, XS_WRITE = 11, TEXT = 256, PATIENCE = 60 };

/* Reads a key into `reply`, or writes it if there is a value. */
static void xenstore(const char *directory, const char *key, const char *value, char *reply)
{
	struct {
		unsigned type, id, transaction, length;
		char text[TEXT];
	} message = { .type = value ? XS_WRITE : XS_READ };
	int bus = open("/dev/xen/xenbus", O_RDWR), header = sizeof message - TEXT;

	message.length = snprintf(message.text, TEXT, "%s/%s%c%s", directory, key, 0, value ?: "");
	*reply = 0;
	if (write(bus, &message, header + message.length) > 0 &&
	    read(bus, &message, sizeof message) >= header)
		snprintf(reply, TEXT, "%.*s", (int)message.length, message.text);
	close(bus);
}

/* The first line of the first file that matches. */
static void first_line(const char *pattern, char *line)
{
	glob_t found;
	FILE *file;

	*line = 0;
	if (glob(pattern, 0, NULL, &found))
		return;
	if ((file = fopen(found.gl_pathv[0], "r"))) {
		if (fgets(line, TEXT, file))
			line[strcspn(line, "\n")] = 0;
		fclose(file);
	}
	globfree(&found);
}

static void pin(pid_t task, int cpu)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	sched_setaffinity(task, sizeof cpus, &cpus);
}

/* On the first CPU, a task runs only while none of a higher rank wants to. */
static void rank(pid_t task, int priority)
{
	pin(task, 0);
	sched_setscheduler(task, SCHED_FIFO, &(struct sched_param){ priority });
}

static void rank_kernel_thread(const char *name, int priority)
{
	char path[32], found[TEXT];

	for (pid_t task = 2; task < 200; task++) {
		snprintf(path, sizeof path, "/proc/%d/comm", task);
		first_line(path, found);
		if (!strcmp(found, name)) {
			rank(task, priority);
			return;
		}
	}
}

static int wait_for_quiet(const char *disk, time_t deadline)
{
	char path[64], line[TEXT];
	int reads, writes;

	snprintf(path, sizeof path, "/sys/class/block/%s/inflight", disk);
	do {
		usleep(100000);
		first_line(path, line);
		if (sscanf(line, "%d %d", &reads, &writes) != 2 || time(NULL) > deadline)
			return -1;
	} while (reads + writes);
	return 0;
}

static int walk_states(const char *disk, time_t deadline)
{
	/* The frontend's state and the backend's answer: closed, initialising, connected. */
	static const char *const steps[][2] = { { "6", "6" }, { "1", "2" }, { "4", "4" } };
	char path[64], frontend[TEXT], backend[TEXT], reply[TEXT];

	snprintf(path, sizeof path, "/sys/block/%s/device/nodename", disk);
	first_line(path, frontend);
	xenstore(frontend, "backend", NULL, backend);
	for (int i = 0; i < 3; i++) {
		xenstore(frontend, "state", steps[i][0], reply);
		do {
			if (time(NULL) > deadline)
				return -1;
			usleep(20000);
			xenstore(backend, "state", NULL, reply);
		} while (strcmp(reply, steps[i][1]));
	}
	return 0;
}

/* `workers` is the process group that uses the disk, or zero. Returns zero on success. */
static int reconnect(const char *disk, pid_t workers)
{
	time_t deadline = time(NULL) + PATIENCE;
	cpu_set_t cpus;
	pid_t spinner;
	int failed;

	mkdir("/proc", 0755);
	mount("proc", "/proc", "proc", 0, NULL);
	if (workers)
		kill(-workers, SIGSTOP);
	/* blkback refuses to reconnect with requests in flight. */
	if (!(failed = wait_for_quiet(disk, deadline))) {
		sched_getaffinity(0, sizeof cpus, &cpus);
		rank_kernel_thread("xenwatch", 1);
		rank_kernel_thread("xenbus", 3);
		rank(0, 3);
		if (!(spinner = fork()))
			for (rank(0, 2);;)
				sched_yield();
		failed = walk_states(disk, deadline);
		kill(spinner, SIGKILL);
		sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){ 0 });
		sched_setaffinity(0, sizeof cpus, &cpus);
	}
	if (workers)
		kill(-workers, SIGCONT);
	return failed;
}
