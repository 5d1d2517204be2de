// Stands for a program that you already have: it calls cuBLAS, and knows nothing of gemmate.
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void check(int status) {
  if (status == 0) return;
  fprintf(stderr, "CUDA or cuBLAS failed with status %d\n", status);
  exit(1);
}

static void time_product(cublasHandle_t handle, int n) {
  const size_t count = (size_t)n * n, bytes = count * sizeof(float);
  const int repeats = n < 1000 ? 200 : 4;
  const float one = 1, zero = 0;
  float *host = malloc(bytes), *a, *c, first;
  for (size_t i = 0; i < count; ++i) host[i] = (float)drand48() - 0.5f;
  check(cudaMalloc((void**)&a, bytes) || cudaMalloc((void**)&c, bytes));
  check(cudaMemcpy(a, host, bytes, cudaMemcpyHostToDevice));

  double least = 1e9, exact = 0;
  for (int round = 0; round < 15; ++round) {
    const double start = seconds();
    for (int i = 0; i < repeats; ++i) {
      check(cublasSgemm(handle, CUBLAS_OP_T, CUBLAS_OP_N, n, n, n, &one, a, n, a, n, &zero, c, n));
    }
    check(cudaDeviceSynchronize());
    const double taken = (seconds() - start) / repeats;
    if (taken < least) least = taken;
  }
  check(cudaMemcpy(&first, c, sizeof first, cudaMemcpyDeviceToHost));
  for (int i = 0; i < n; ++i) exact += (double)host[i] * host[i];
  printf("sgemm of size %d took %.2f us, and C[0] is off by %.1e\n", n, least * 1e6,
         first / exact - 1);
  check(cudaFree(a) || cudaFree(c));
  free(host);
}

int main(int count, char** sizes) {
  cublasHandle_t handle;
  check(cublasCreate(&handle));
  for (int i = 1; i < count; ++i) time_product(handle, atoi(sizes[i]));
  return cublasDestroy(handle);
}
