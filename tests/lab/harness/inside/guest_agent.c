/*
 * A guest's only program. It reads lines on the console:
 *
 *     TAG status
 *     TAG work DEVICE WORKLOAD DEPTH FLOWS
 *     TAG reconnect DEVICE
 *     TAG reboot
 *
 * and answers each with "TAG BOOT UPTIME_MS" and, for each device,
 * DEVICE:REQUESTS:BYTES:ERRORS:LONGEST_MS:P99_MS.
 * Each argument DEVICE:WORKLOAD:DEPTH:FLOWS starts a workload at boot.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <linux/aio_abi.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/param.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <termios.h>
#include <time.h>

#include "device.h"
#include "journal_writer.h"
#include "modules.h"
#include "reconnect.h"

enum { MAX_DEVICES = 16, MAX_DEPTH = 64, SMALL = 4096, LARGE = 1 << 20 };
enum { SINK_PORT = 9, SOURCE_PORT = 19 };
#define BRIDGE_ADDRESS "198.18.0.1"

static struct device *devices;
static char *large_buffer;

static int file_ends_with(const char *path, const char *suffix)
{
	char text[128];
	int file = open(path, O_RDONLY);
	ssize_t length = read(file, text, sizeof text), wanted = strlen(suffix);

	close(file);
	return length >= wanted && !memcmp(text + length - wanted, suffix, wanted);
}

/*
 * By serial number, since the kernel's names follow the order of plugging and libvirt's do not.
 * A Xen disk has the name that the host gave it.
 */
static int open_disk(const char *name)
{
	char path[128];
	glob_t found;
	int disk = -1;

	if (name[0] == 'x') {
		snprintf(path, sizeof path, "/dev/%s", name);
		return open(path, O_RDWR | O_DIRECT);
	}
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

static int wait_for_disk(const char *name)
{
	int disk;

	while ((disk = open_disk(name)) < 0)
		usleep(300000);
	return disk;
}

/*
 * One huge page where possible, so that no layer below has to split a large request. All workers
 * share it: the guest has only one, and a worker that has just been killed may still hold it.
 */
static char *contiguous_buffer(void)
{
	char *buffer = mmap(NULL, 2 * LARGE, PROT_READ | PROT_WRITE,
			    MAP_SHARED | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);

	return buffer == MAP_FAILED ? aligned_alloc(SMALL, LARGE) : buffer;
}

static void use_disk(struct device *device, const char *workload, int depth)
{
	int disk, scattered = !strncmp(workload, "rand", 4), writing = !!strstr(workload, "write");
	int mixed = !!strstr(workload, "mixed");
	long size = scattered ? SMALL : LARGE, blocks, next = 0, free_slots = depth;
	char *buffer = scattered ? aligned_alloc(SMALL, SMALL) : large_buffer;
	struct io_event events[MAX_DEPTH];
	struct iocb requests[MAX_DEPTH], *batch[MAX_DEPTH];
	aio_context_t context = 0;
	unsigned long sent = 0;

	disk = wait_for_disk(device->name);
	blocks = lseek(disk, 0, SEEK_END) / size;
	memset(buffer, 0x5a, size);
	syscall(SYS_io_setup, depth, &context);
	for (;;) {
		struct timespec patience = { .tv_sec = 1 };

		if (free_slots > 0)
			sent = milliseconds();
		for (long i = 0; i < free_slots; i++) {
			writing ^= mixed;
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
			if (depth == 1)
				device->took[MIN(milliseconds() - sent, SLOWEST_MS)]++;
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
		int unacknowledged = 0;
		ssize_t count;

		configure_interface(device->name);
		setsockopt(stream, SOL_SOCKET, SO_BINDTODEVICE, device->name, strlen(device->name));
		setsockopt(stream, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
		/* A short backlog wakes a slow sender often enough to keep its counters fresh. */
		setsockopt(stream, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){ sizeof buffer }, sizeof(int));
		if (!connect(stream, (struct sockaddr *)&peer, sizeof peer))
			while ((count = sending ? send(stream, buffer, sizeof buffer, MSG_NOSIGNAL)
						: recv(stream, buffer, sizeof buffer, 0)) > 0) {
				/* Sent bytes count once they have arrived. */
				count += unacknowledged;
				if (sending)
					ioctl(stream, SIOCOUTQ, &unacknowledged);
				device->requests++;
				device->bytes += count - unacknowledged;
			}
		device->errors++;
		close(stream);
	}
}

static struct device *find(const char *name)
{
	struct device *device = devices;

	while (device < devices + MAX_DEVICES - 1 && *device->name && strcmp(device->name, name))
		device++;
	strcpy(device->name, name);
	return device;
}

/* Returns in each of `flows` processes. A disk's ring is chosen by the CPU, so they spread out. */
static void split(int flows)
{
	int flow = flows - 1;
	cpu_set_t cpus;

	while (flow > 0 && fork())
		flow--;
	srandom(random() + flow);
	sched_getaffinity(0, sizeof cpus, &cpus);
	if (flows > 1)
		pin(0, flow % CPU_COUNT(&cpus));
}

static void end_worker(struct device *device)
{
	unsigned long deadline = milliseconds() + 1000 * PATIENCE;

	if (!device->worker)
		return;
	while (device->journalling && !kill(device->worker, SIGTERM) && milliseconds() < deadline)
		usleep(20000);
	kill(-device->worker, SIGKILL);
	device->worker = 0;
}

static void work(const char *name, const char *workload, int depth, int flows)
{
	struct device *device = find(name);
	int network = !strncmp(name, "eth", 3);
	pid_t worker;

	end_worker(device);
	memset(device->took, 0, sizeof device->took);
	if ((device->journalling = !strcmp(workload, "journal"))) {
		device->requests = device->journalled;
		device->longest_ms = 0;
		flows = 1;
	}
	if (!strcmp(workload, "idle"))
		return;
	/* On demand, because each module adds to the boot of every guest. */
	load_modules(network ? "eth" : name[0] == 's' ? "sd" : "vd");
	if ((worker = fork())) {
		setpgid(worker, worker);
		device->worker = worker;
		return;
	}
	setpgid(0, 0);
	split(flows);
	if (network)
		use_network(device, workload);
	else if (device->journalling)
		write_journal(device, wait_for_disk(name));
	else
		use_disk(device, workload, depth < MAX_DEPTH ? depth : MAX_DEPTH);
	_exit(1);
}

/* Rounded up. */
static int percentile_99(const struct device *device)
{
	unsigned long all = 0, slower = 0;
	int ms = SLOWEST_MS;

	for (int i = 0; i <= SLOWEST_MS; i++)
		all += device->took[i];
	while (ms > 0 && (slower += device->took[ms]) * 100 <= all)
		ms--;
	return all ? ms + 1 : 0;
}

static void answer(const char *tag, long boot)
{
	printf("%s %ld %lu", tag, boot, milliseconds());
	for (struct device *d = devices; d < devices + MAX_DEVICES && *d->name; d++)
		printf(" %s:%lu:%lu:%lu:%lu:%d", d->name, d->requests, d->bytes, d->errors,
		       d->longest_ms, percentile_99(d));
	printf("\n");
	fflush(stdout);
}

int main(int argc, char **argv)
{
	char line[128], tag[16], name[16], workload[16];
	struct termios console;
	struct timespec now;
	int depth, flows;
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
	large_buffer = contiguous_buffer();
	load_modules("pci");
	/* Even an idle Xen guest connects its devices, as a real one would. */
	load_modules("xen");
	for (int i = 1; i < argc; i++)
		if (sscanf(argv[i], "%15[^:]:%15[^:]:%d:%d", name, workload, &depth, &flows) == 4)
			work(name, workload, depth, flows);
	/* A line of its own: the console may have echoed part of an order. */
	answer("\nready", boot);
	for (;;) {
		if (!fgets(line, sizeof line, stdin) || sscanf(line, "%15s", tag) != 1) {
			clearerr(stdin);
			continue;
		}
		if (sscanf(line, "%*s work %15s %15s %d %d", name, workload, &depth, &flows) == 4)
			work(name, workload, depth, flows);
		if (sscanf(line, "%*s reconnect %15s", name) == 1 && reconnect(name, find(name)->worker))
			find(name)->errors++;
		answer(tag, boot);
		if (strstr(line, " reboot")) {
			tcdrain(1);
			reboot(RB_AUTOBOOT);
		}
	}
}
