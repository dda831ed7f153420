// Preloaded, this moves a process's wall clock by CLOCK_ERROR_SECONDS, and leaves its monotonic clock alone.
// libfaketime 0.9.10 will not do: under it time.sleep fails, and librdkafka's waits last as long as the error.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/time.h>
#include <threads.h>
#include <time.h>

static long error_seconds;

__attribute__((constructor)) static void read_error(void) { error_seconds = atol(getenv("CLOCK_ERROR_SECONDS")); }

int clock_gettime(clockid_t clock, struct timespec *now) {
  static int (*real)(clockid_t, struct timespec *);
  if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
  int result = real(clock, now);
  if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE) now->tv_sec += error_seconds;
  return result;
}

int gettimeofday(struct timeval *now, void *zone) {
  struct timespec exact;
  clock_gettime(CLOCK_REALTIME, &exact);
  TIMESPEC_TO_TIMEVAL(now, &exact);
  return 0;
}

time_t time(time_t *copy) {
  struct timespec exact;
  clock_gettime(CLOCK_REALTIME, &exact);
  if (copy) *copy = exact.tv_sec;
  return exact.tv_sec;
}

// The deadline was worked out by the wrong clock, and the kernel goes by the right one.
int cnd_timedwait(cnd_t *condition, mtx_t *mutex, const struct timespec *deadline) {
  static int (*real)(cnd_t *, mtx_t *, const struct timespec *);
  if (!real) real = dlsym(RTLD_NEXT, "cnd_timedwait");
  struct timespec right = {deadline->tv_sec - error_seconds, deadline->tv_nsec};
  return real(condition, mutex, &right);
}
