/*
 * A guest's only program. It reads lines on the console:
 *
 *     TAG status
 *     TAG work DEVICE WORKLOAD DEPTH
 *
 * and answers each with "TAG BOOT UPTIME_MS" and a DEVICE:REQUESTS:BYTES:ERRORS for each device.
 * Each argument DEVICE:WORKLOAD:DEPTH starts a workload at boot.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <linux/aio_abi.h>
#include <net/if.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <termios.h>
#include <time.h>

#include "modules.h"

enum { MAX_DEVICES = 16, MAX_DEPTH = 64, SMALL = 4096, LARGE = 1 << 20 };
enum { SINK_PORT = 9, SOURCE_PORT = 19 };
#define BRIDGE_ADDRESS "198.18.0.1"

/* Shared between the agent and the one worker process that each busy device has. */
static struct device {
	char name[16];
	pid_t worker;
	unsigned long requests, bytes, errors;
} *devices;

static int file_ends_with(const char *path, const char *suffix)
{
	char text[128];
	int file = open(path, O_RDONLY);
	ssize_t length = read(file, text, sizeof text), wanted = strlen(suffix);

	close(file);
	return length >= wanted && !memcmp(text + length - wanted, suffix, wanted);
}

/* By serial number, since the kernel's names follow the order of plugging and libvirt's do not. */
static int open_disk(const char *name)
{
	char path[128];
	glob_t found;
	int disk = -1;

	if (glob("/sys/block/*", 0, NULL, &found))
		return -1;
	for (size_t i = 0; i < found.gl_pathc && disk < 0; i++) {
		const char *kernel_name = strrchr(found.gl_pathv[i], '/') + 1;

		snprintf(path, sizeof path, "%s/%s", found.gl_pathv[i],
			 kernel_name[0] == 'v' ? "serial" : "device/vpd_pg80");
		if (file_ends_with(path, name)) {
			snprintf(path, sizeof path, "/dev/%s", kernel_name);
			disk = open(path, O_RDWR | O_DIRECT);
		}
	}
	globfree(&found);
	return disk;
}

/* One huge page where possible, so that no layer below has to split a large request. */
static char *contiguous_buffer(void)
{
	char *buffer = mmap(NULL, 2 * LARGE, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);

	return buffer == MAP_FAILED ? aligned_alloc(SMALL, LARGE) : buffer;
}

static void use_disk(struct device *device, const char *workload, int depth)
{
	int disk, scattered = !strncmp(workload, "rand", 4), writing = !!strstr(workload, "write");
	long size = scattered ? SMALL : LARGE, blocks, next = 0, free_slots = depth;
	char *buffer = scattered ? aligned_alloc(SMALL, SMALL) : contiguous_buffer();
	struct io_event events[MAX_DEPTH];
	struct iocb requests[MAX_DEPTH], *batch[MAX_DEPTH];
	aio_context_t context = 0;

	while ((disk = open_disk(device->name)) < 0)
		usleep(300000);
	blocks = lseek(disk, 0, SEEK_END) / size;
	memset(buffer, 0x5a, size);
	syscall(SYS_io_setup, depth, &context);
	for (;;) {
		struct timespec patience = { .tv_sec = 1 };

		for (long i = 0; i < free_slots; i++) {
			requests[i] = (struct iocb){
				.aio_lio_opcode = writing ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD,
				.aio_fildes = disk,
				.aio_buf = (unsigned long)buffer,
				.aio_nbytes = size,
				.aio_offset = (scattered ? random() : next++) % blocks * size,
			};
			batch[i] = &requests[i];
		}
		if (free_slots > 0 && syscall(SYS_io_submit, context, free_slots, batch) != free_slots) {
			device->errors++;
			return;
		}
		/* Refilling half of the queue at a time saves the emulated host much of its CPU. */
		free_slots = syscall(SYS_io_getevents, context, (depth + 1) / 2, depth, events, &patience);
		for (long i = 0; i < free_slots; i++) {
			if (events[i].res != size) {
				device->errors++;
				return;
			}
			device->requests++;
			device->bytes += size;
		}
	}
}

/* The last two bytes of the MAC address are those of the IP address. */
static void configure_interface(const char *name)
{
	int control = socket(AF_INET, SOCK_DGRAM, 0);
	struct ifreq request = { 0 };
	struct sockaddr_in address = { AF_INET, 0, { inet_addr(BRIDGE_ADDRESS) }, { 0 } };

	strcpy(request.ifr_name, name);
	while (ioctl(control, SIOCGIFHWADDR, &request))
		usleep(300000);
	memcpy((char *)&address.sin_addr + 2, request.ifr_hwaddr.sa_data + 4, 2);
	memcpy(&request.ifr_addr, &address, sizeof address);
	ioctl(control, SIOCSIFADDR, &request);
	address.sin_addr.s_addr = inet_addr("255.255.0.0");
	memcpy(&request.ifr_netmask, &address, sizeof address);
	ioctl(control, SIOCSIFNETMASK, &request);
	request.ifr_flags = IFF_UP;
	ioctl(control, SIOCSIFFLAGS, &request);
	close(control);
}

static void use_network(struct device *device, const char *workload)
{
	static char buffer[1 << 16];
	int sending = !strcmp(workload, "send");
	struct sockaddr_in peer = {
		AF_INET, htons(sending ? SINK_PORT : SOURCE_PORT), { inet_addr(BRIDGE_ADDRESS) }, { 0 }
	};
	/* Without it, a connection whose peer stayed behind in a migration would wait for ever. */
	struct timeval patience = { .tv_sec = 5 };

	for (;; sleep(1)) {
		int stream = socket(AF_INET, SOCK_STREAM, 0);
		ssize_t count;

		configure_interface(device->name);
		setsockopt(stream, SOL_SOCKET, SO_BINDTODEVICE, device->name, strlen(device->name));
		setsockopt(stream, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
		if (!connect(stream, (struct sockaddr *)&peer, sizeof peer))
			while ((count = sending ? send(stream, buffer, sizeof buffer, MSG_NOSIGNAL)
						: recv(stream, buffer, sizeof buffer, 0)) > 0) {
				device->requests++;
				device->bytes += count;
			}
		device->errors++;
		close(stream);
	}
}

static void work(const char *name, const char *workload, int depth)
{
	struct device *device = devices;
	int network = !strncmp(name, "eth", 3);
	pid_t worker;

	while (device < devices + MAX_DEVICES - 1 && *device->name && strcmp(device->name, name))
		device++;
	strcpy(device->name, name);
	if (device->worker)
		kill(device->worker, SIGKILL);
	device->worker = 0;
	if (!strcmp(workload, "idle"))
		return;
	/* On demand, because each module adds to the boot of every guest. */
	load_modules(network ? "eth" : name[0] == 's' ? "sd" : "vd");
	if ((worker = fork())) {
		device->worker = worker;
		return;
	}
	if (network)
		use_network(device, workload);
	else
		use_disk(device, workload, depth < MAX_DEPTH ? depth : MAX_DEPTH);
	_exit(1);
}

static void answer(const char *tag, long boot)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	printf("%s %ld %ld", tag, boot, now.tv_sec * 1000 + now.tv_nsec / 1000000);
	for (struct device *d = devices; d < devices + MAX_DEVICES && *d->name; d++)
		printf(" %s:%lu:%lu:%lu", d->name, d->requests, d->bytes, d->errors);
	printf("\n");
	fflush(stdout);
}

int main(int argc, char **argv)
{
	char line[128], tag[16], name[16], workload[16];
	struct termios console;
	struct timespec now;
	int depth;
	long boot;

	mkdir("/sys", 0755);
	mount("sys", "/sys", "sysfs", 0, NULL);
	mount("dev", "/dev", "devtmpfs", 0, NULL);
	signal(SIGCHLD, SIG_IGN);
	tcgetattr(0, &console);
	console.c_lflag &= ~ECHO;
	tcsetattr(0, TCSAFLUSH, &console);
	clock_gettime(CLOCK_REALTIME, &now);
	srandom(now.tv_sec ^ now.tv_nsec);
	boot = random();
	devices = mmap(NULL, MAX_DEVICES * sizeof *devices, PROT_READ | PROT_WRITE,
		       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	load_modules("pci");
	for (int i = 1; i < argc; i++)
		if (sscanf(argv[i], "%15[^:]:%15[^:]:%d", name, workload, &depth) == 3)
			work(name, workload, depth);
	answer("ready", boot);
	for (;;) {
		if (!fgets(line, sizeof line, stdin) || sscanf(line, "%15s", tag) != 1) {
			clearerr(stdin);
			continue;
		}
		if (sscanf(line, "%*s work %15s %15s %d", name, workload, &depth) == 3)
			work(name, workload, depth);
		answer(tag, boot);
	}
}
