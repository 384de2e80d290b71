// In place of JNI, this Module sends each call to the real runtime in test_handoff.py.
// A tensor travels as one line: its type, its sizes and its values, with semicolons between them.
package org.pytorch.executorch

import java.net.InetAddress
import java.net.Socket

class Module private constructor(path: String) {
    private val socket = Socket(InetAddress.getLoopbackAddress(), System.getProperty("port").toInt())
    private val replies = socket.getInputStream().bufferedReader()
    private val pools = HashMap<String, ThreadPool>() // A method keeps the pool of its first call.
    private val outputs = HashMap<String, Array<EValue>>()

    init {
        send(listOf(path))
    }

    /** The pause lets another caller in, as a phone's scheduler could. */
    fun execute(methodName: String, vararg inputs: EValue) = call(methodName, inputs).also { Thread.sleep(20) }

    @Synchronized
    private fun call(methodName: String, inputs: Array<out EValue>): Array<EValue> {
        pools.getOrPut(methodName) { ThreadPool.current }.run()
        send(listOf(methodName, "${inputs.size}") + inputs.map { written(it.toTensor()) })
        val results = Array(replies.readLine().toInt()) { EValue.from(parsed(replies.readLine())) }
        // The real outputs are views of the method's memory, so a call overwrites the last one's.
        outputs.put(methodName, results)?.zip(results) { old, new -> old.toTensor().data = new.toTensor().data }
        return results
    }

    fun destroy() = socket.close()

    private fun send(lines: List<String>) =
        socket.getOutputStream().write(lines.joinToString("\n", postfix = "\n").toByteArray())

    private fun written(tensor: Tensor): String {
        val values = when (tensor.dtype()) {
            DType.UINT8 -> tensor.dataAsUnsignedByteArray.toList()
            DType.INT8 -> tensor.dataAsByteArray.toList()
            DType.INT32 -> tensor.dataAsIntArray.toList()
            DType.INT64 -> tensor.dataAsLongArray.toList()
            DType.HALF -> tensor.dataAsShortArray.toList()
            DType.FLOAT -> tensor.dataAsFloatArray.toList()
            else -> tensor.dataAsDoubleArray.toList()
        }
        return "${tensor.dtype()};${tensor.shape().joinToString(" ")};${values.joinToString(" ")}"
    }

    private fun parsed(line: String): Tensor {
        val (type, sizes, values) = line.split(";").map { part -> part.split(" ").filter { it != "" } }
        val shape = sizes.map { it.toLong() }.toLongArray()
        return when (DType.valueOf(type[0])) {
            DType.UINT8 -> Tensor.fromBlobUnsigned(values.map { it.toByte() }.toByteArray(), shape)
            DType.INT8 -> Tensor.fromBlob(values.map { it.toByte() }.toByteArray(), shape)
            DType.INT32 -> Tensor.fromBlob(values.map { it.toInt() }.toIntArray(), shape)
            DType.INT64 -> Tensor.fromBlob(values.map { it.toLong() }.toLongArray(), shape)
            DType.HALF -> Tensor.fromBlob(values.map { it.toShort() }.toShortArray(), shape)
            DType.FLOAT -> Tensor.fromBlob(values.map { it.toFloat() }.toFloatArray(), shape)
            else -> Tensor.fromBlob(values.map { it.toDouble() }.toDoubleArray(), shape)
        }
    }

    companion object {
        const val LOAD_MODE_FILE = 0

        fun load(modelPath: String, loadMode: Int, numThreads: Int): Module {
            require(loadMode == LOAD_MODE_FILE)
            ThreadPool.reset(if (numThreads != 0) numThreads else ThreadPool.CORES / 2)
            return Module(modelPath)
        }
    }
}
