/* A host's initramfs: mounts the root disk and starts systemd. */
#include <err.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "modules.h"

int main(void)
{
	load_modules("root");
	mkdir("/root", 0755);
	if (mount("dev", "/dev", "devtmpfs", 0, NULL))
		err(1, "/dev");
	if (mount("/dev/vda", "/root", "ext4", MS_NOATIME, NULL))
		err(1, "/dev/vda");
	if (chdir("/root") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot("."))
		err(1, "switching root");
	execl("/sbin/init", "/sbin/init", NULL);
	err(1, "/sbin/init");
}
