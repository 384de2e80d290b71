// `deploykit handoff` wrote this file. Run it again after each export, instead of editing here.
// In build.gradle.kts: implementation("org.pytorch:executorch-android:1.5.1")
package com.earlier

import android.content.Context
import java.io.Closeable
import java.io.File
import org.pytorch.executorch.EValue
import org.pytorch.executorch.Module
import org.pytorch.executorch.Tensor

/**
 * Runs the model "model", which was exported for "arm64-dotprod".
 *
 * Every array is in row-major order. Call one instance from one thread at a time, and not from the
 * main thread.
 */
class Earlier(private val path: String, private val threads: Int = THREADS) : Closeable {
    private val module = load()

    /** A result whose shape can change from call to call. */
    class Shaped<T>(val data: T, val shape: LongArray)

    /**
     * @param input float32 [1, input1, input2]
     * @param input1 from 1 to 16
     * @param input2 from 1 to 8
     * @return float32 [1, 16, 4] at most
     */
    fun forward(input: FloatArray, input1: Int, input2: Int): Shaped<FloatArray> {
        require(input1 in 1..16) { "input1 must be from 1 to 16, but is $input1." }
        require(input2 in 1..8) { "input2 must be from 1 to 8, but is $input2." }
        val results = module.execute(
            "forward",
            EValue.from(Tensor.fromBlob(input, shapeOf("input", input.size, 1, input1, input2)))
        )
        return Shaped(results[0].toTensor().dataAsFloatArray, results[0].toTensor().shape())
    }

    override fun close() = module.destroy()

    private fun load(): Module = Module.load(path, Module.LOAD_MODE_FILE, threads)

    private fun shapeOf(name: String, given: Int, vararg sizes: Int): LongArray {
        val wanted = sizes.fold(1L) { product, size -> product * size }
        require(given.toLong() == wanted) { "$name has $given values, but ${sizes.toList()} needs $wanted." }
        return LongArray(sizes.size) { sizes[it].toLong() }
    }

    companion object {
        /** No run was given, so this count was not measured. To choose, measure on a phone with `push-and-bench --threads 1,2,4`. */
        const val THREADS = 1

        /** ExecuTorch needs a path, so the first call copies the model out of the app's assets. */
        @JvmStatic
        @JvmOverloads
        @Synchronized
        fun fromAssets(context: Context, threads: Int = THREADS): Earlier {
            val folder = File(context.noBackupFilesDir, "deploykit/com.earlier.Earlier")
            val file = File(folder, "19312793a8cf7216.pte")
            if (!file.exists()) {
                folder.deleteRecursively() // It holds the model of the app's last version.
                folder.mkdirs()
                val partial = File(folder, "partial")
                context.assets.open("deploykit/com.earlier.Earlier/model.pte").use { source ->
                    partial.outputStream().use { source.copyTo(it) }
                }
                check(partial.renameTo(file)) { "$file could not be written." }
            }
            return Earlier(file.path, threads)
        }
    }
}
