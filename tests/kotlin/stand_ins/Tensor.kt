// A tensor with the members of ExecuTorch's that the generated class uses, and the same strictness.
package org.pytorch.executorch

enum class DType { UINT8, INT8, INT32, INT64, HALF, FLOAT, DOUBLE }

class Tensor private constructor(private val type: DType, internal var data: Any, private val sizes: LongArray) {
    fun dtype() = type
    fun shape() = sizes.copyOf()

    val dataAsUnsignedByteArray get() = dataOf(DType.UINT8) as ByteArray
    val dataAsByteArray get() = dataOf(DType.INT8) as ByteArray
    val dataAsIntArray get() = dataOf(DType.INT32) as IntArray
    val dataAsLongArray get() = dataOf(DType.INT64) as LongArray
    val dataAsShortArray get() = dataOf(DType.HALF) as ShortArray
    val dataAsFloatArray get() = dataOf(DType.FLOAT) as FloatArray
    val dataAsDoubleArray get() = dataOf(DType.DOUBLE) as DoubleArray

    private fun dataOf(wanted: DType) = data.also { check(type == wanted) { "It is $type, not $wanted." } }

    companion object {
        fun fromBlobUnsigned(data: ByteArray, shape: LongArray) = Tensor(DType.UINT8, data, shape)
        fun fromBlob(data: ByteArray, shape: LongArray) = Tensor(DType.INT8, data, shape)
        fun fromBlob(data: IntArray, shape: LongArray) = Tensor(DType.INT32, data, shape)
        fun fromBlob(data: LongArray, shape: LongArray) = Tensor(DType.INT64, data, shape)
        fun fromBlob(data: ShortArray, shape: LongArray) = Tensor(DType.HALF, data, shape)
        fun fromBlob(data: FloatArray, shape: LongArray) = Tensor(DType.FLOAT, data, shape)
        fun fromBlob(data: DoubleArray, shape: LongArray) = Tensor(DType.DOUBLE, data, shape)
    }
}

class EValue private constructor(private val tensor: Tensor) {
    fun toTensor() = tensor

    companion object {
        fun from(tensor: Tensor) = EValue(tensor)
    }
}
