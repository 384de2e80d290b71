// test_handoff.py puts this file among the sources of an app, before it generates com.chat.Net.
package com.example

import com.chat.Net
import org.junit.Assert.assertTrue
import org.junit.Test
import org.pytorch.executorch.extension.llm.LlmModule

class LlmFirstTest {
    @Test
    fun allClassesUseItsPool() {
        val refusal = runCatching { Net(TINY) }.exceptionOrNull()?.message
        assertTrue(refusal, refusal.orEmpty().contains("call Net.afterLlmModule()"))
        val llm = LlmModule().apply { generate() }
        Net.afterLlmModule()
        val models = Pair(Net(TINY).apply { forward(ROWS) }, com.two.Net(TINY).apply { forward(ROWS) })
        llm.generate()
        LlmModule().generate()
        models.first.forward(ROWS)
        models.second.forward(ROWS)
    }
}

class LlmLastTest {
    @Test
    fun theWrongOrderIsAnError() {
        com.two.Net(TINY).forward(ROWS)
        LlmModule()
        val refusal = runCatching { Net.afterLlmModule() }.exceptionOrNull()?.message
        assertTrue(refusal, refusal.orEmpty().contains("Create the LlmModule first"))
    }
}
