/* Loads kernel modules without the cost of starting modprobe. */
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The files under /modules/SET are named so that they sort in dependency order. */
static void load_modules(const char *set)
{
	char pattern[64];
	glob_t found;

	snprintf(pattern, sizeof pattern, "/modules/%s/*", set);
	if (glob(pattern, 0, NULL, &found))
		return;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		int module = open(found.gl_pathv[i], O_RDONLY);

		if (syscall(SYS_finit_module, module, "", 0))
			perror(found.gl_pathv[i]);
		close(module);
		unlink(found.gl_pathv[i]);
	}
	globfree(&found);
}
