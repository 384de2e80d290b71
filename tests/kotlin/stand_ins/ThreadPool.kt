// The process's one pool, as ExecuTorch's threadpool.cpp, jni_layer.cpp and jni_layer_llama.cpp
// treat it, on a phone with eight cores of which six are fast.
package org.pytorch.executorch

class ThreadPool(val threads: Int) {
    /** Where the real runtime would read freed memory, this throws. */
    fun run() = check(this === current) { "Use after free of the pool with $threads threads." }

    companion object {
        const val CORES = 8
        const val FAST_CORES = 6

        @Volatile
        var current = ThreadPool(FAST_CORES)

        fun reset(threads: Int) {
            if (threads > 0 && threads != current.threads) current = ThreadPool(threads)
        }
    }
}
