// Only what LlmModule does to the thread pool.
package org.pytorch.executorch.extension.llm

import org.pytorch.executorch.ThreadPool

class LlmModule {
    private val pool by lazy { ThreadPool.current }

    init {
        ThreadPool.reset(ThreadPool.FAST_CORES - 1)
    }

    fun generate() = pool.run()
}
