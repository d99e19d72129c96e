/* As much of NVIDIA's management library as torch, vLLM and Spout ask for. Variables describe the cards. */
#include <stdio.h>
#include <stdlib.h>

static int number(const char *name) { return atoi(getenv(name)); }

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "%s", getenv("PRETEND_DRIVER"));
    return 0;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = number("PRETEND_COUNT");
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(index + 1L);
    return index < (unsigned)number("PRETEND_COUNT") ? 0 : 2;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    snprintf(name, size, "%s", getenv("PRETEND_NAME"));
    return 0;
}

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%08lx", (unsigned long)handle);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
    *major = number("PRETEND_CAPABILITY") / 10;
    *minor = number("PRETEND_CAPABILITY") % 10;
    return 0;
}

/* The three fields are the total, free and used bytes. */
int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long *memory) {
    memory[0] = memory[1] = (unsigned long long)number("PRETEND_MIB") << 20;
    memory[2] = 0;
    return 0;
}
