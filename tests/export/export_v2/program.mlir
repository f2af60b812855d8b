// torch-pjrt export, version 2
module @exported {
func.func private @f0(%20: tensor<9x4xf32>, %0: tensor<2x5xi64>) -> (tensor<2x5x4xf32>, tensor<2xi64>) {
  %1 = "stablehlo.constant"() {value = dense<9> : tensor<i64>} : () -> (tensor<i64>)
  %2 = "stablehlo.broadcast_in_dim"(%1) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<2x5xi64>)
  %3 = "stablehlo.compare"(%0, %2) {comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<2x5xi64>, tensor<2x5xi64>) -> (tensor<2x5xi1>)
  %4 = "stablehlo.constant"() {value = dense<0> : tensor<i64>} : () -> (tensor<i64>)
  %5 = "stablehlo.broadcast_in_dim"(%4) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<2x5xi64>)
  %6 = "stablehlo.compare"(%0, %5) {comparison_direction = #stablehlo<comparison_direction GE>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<2x5xi64>, tensor<2x5xi64>) -> (tensor<2x5xi1>)
  %7 = "stablehlo.and"(%6, %3) : (tensor<2x5xi1>, tensor<2x5xi1>) -> (tensor<2x5xi1>)
  %8 = "stablehlo.not"(%7) : (tensor<2x5xi1>) -> (tensor<2x5xi1>)
  %9 = "stablehlo.constant"() {value = dense<false> : tensor<i1>} : () -> (tensor<i1>)
  %10 = "stablehlo.reduce"(%8, %9) ({
  ^bb0(%16777216: tensor<i1>, %16777217: tensor<i1>):
  %16777218 = "stablehlo.or"(%16777216, %16777217) : (tensor<i1>, tensor<i1>) -> (tensor<i1>)
  "stablehlo.return"(%16777218) : (tensor<i1>) -> ()
  }) {dimensions = array<i64: 0, 1>} : (tensor<2x5xi1>, tensor<i1>) -> (tensor<i1>)
  %11 = "stablehlo.convert"(%10) : (tensor<i1>) -> (tensor<i64>)
  %12 = "stablehlo.constant"() {value = dense<-9223372036854775808> : tensor<i64>} : () -> (tensor<i64>)
  %13 = "stablehlo.broadcast_in_dim"(%12) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<2x5xi64>)
  %14 = "stablehlo.select"(%7, %13, %0) : (tensor<2x5xi1>, tensor<2x5xi64>, tensor<2x5xi64>) -> (tensor<2x5xi64>)
  %15 = "stablehlo.constant"() {value = dense<-9223372036854775808> : tensor<i64>} : () -> (tensor<i64>)
  %16 = "stablehlo.reduce"(%14, %15) ({
  ^bb0(%16777216: tensor<i64>, %16777217: tensor<i64>):
  %16777218 = "stablehlo.maximum"(%16777216, %16777217) : (tensor<i64>, tensor<i64>) -> (tensor<i64>)
  "stablehlo.return"(%16777218) : (tensor<i64>) -> ()
  }) {dimensions = array<i64: 0, 1>} : (tensor<2x5xi64>, tensor<i64>) -> (tensor<i64>)
  %17 = "stablehlo.reshape"(%11) : (tensor<i64>) -> (tensor<1xi64>)
  %18 = "stablehlo.reshape"(%16) : (tensor<i64>) -> (tensor<1xi64>)
  %19 = "stablehlo.concatenate"(%17, %18) {dimension = 0 : i64} : (tensor<1xi64>, tensor<1xi64>) -> (tensor<2xi64>)
  %21 = "stablehlo.constant"() {value = dense<-1> : tensor<i64>} : () -> (tensor<i64>)
  %22 = "stablehlo.broadcast_in_dim"(%21) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<2x5xi64>)
  %23 = "stablehlo.maximum"(%0, %22) : (tensor<2x5xi64>, tensor<2x5xi64>) -> (tensor<2x5xi64>)
  %24 = "stablehlo.constant"() {value = dense<2147483647> : tensor<i64>} : () -> (tensor<i64>)
  %25 = "stablehlo.broadcast_in_dim"(%24) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<2x5xi64>)
  %26 = "stablehlo.minimum"(%23, %25) : (tensor<2x5xi64>, tensor<2x5xi64>) -> (tensor<2x5xi64>)
  %27 = "stablehlo.convert"(%26) : (tensor<2x5xi64>) -> (tensor<2x5xi32>)
  %28 = "stablehlo.reshape"(%27) : (tensor<2x5xi32>) -> (tensor<2x5x1xi32>)
  %29 = "stablehlo.gather"(%20, %28) {dimension_numbers = #stablehlo.gather<offset_dims = [2], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 2>, slice_sizes = array<i64: 1, 4>} : (tensor<9x4xf32>, tensor<2x5x1xi32>) -> (tensor<2x5x4xf32>)
  "func.return"(%29, %19) : (tensor<2x5x4xf32>, tensor<2xi64>) -> ()
}
func.func private @f1(%0: tensor<2x5x4xf32>) -> (tensor<10x4xf32>) {
  %1 = "stablehlo.reshape"(%0) : (tensor<2x5x4xf32>) -> (tensor<40xf32>)
  %2 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %3 = "stablehlo.reshape"(%0) : (tensor<2x5x4xf32>) -> (tensor<10x4xf32>)
  "func.return"(%3) : (tensor<10x4xf32>) -> ()
}
func.func private @f2(%1: tensor<10x4xf32>, %0: tensor<3x4xf32>) -> (tensor<10x3xf32>) {
  %2 = "stablehlo.dot_general"(%1, %0) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1]>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]} : (tensor<10x4xf32>, tensor<3x4xf32>) -> (tensor<10x3xf32>)
  "func.return"(%2) : (tensor<10x3xf32>) -> ()
}
func.func private @f3(%0: tensor<10x3xf32>) -> (tensor<2x5x3xf32>) {
  %1 = "stablehlo.reshape"(%0) : (tensor<10x3xf32>) -> (tensor<30xf32>)
  %2 = "stablehlo.constant"() {value = dense<0> : tensor<i32>} : () -> (tensor<i32>)
  %3 = "stablehlo.reshape"(%0) : (tensor<10x3xf32>) -> (tensor<2x5x3xf32>)
  "func.return"(%3) : (tensor<2x5x3xf32>) -> ()
}
func.func public @main(%0: tensor<2x5xi64>, %1: tensor<9x4xf32>, %2: tensor<3x4xf32>) -> (tensor<2x5x3xf32>, tensor<2xi64>) {
  %4, %5 = "func.call"(%1, %0) {callee = @f0} : (tensor<9x4xf32>, tensor<2x5xi64>) -> (tensor<2x5x4xf32>, tensor<2xi64>)
  %6 = "func.call"(%4) {callee = @f1} : (tensor<2x5x4xf32>) -> (tensor<10x4xf32>)
  %7 = "func.call"(%6, %2) {callee = @f2} : (tensor<10x4xf32>, tensor<3x4xf32>) -> (tensor<10x3xf32>)
  %8 = "func.call"(%7) {callee = @f3} : (tensor<10x3xf32>) -> (tensor<2x5x3xf32>)
  "func.return"(%8, %5) : (tensor<2x5x3xf32>, tensor<2xi64>) -> ()
}
}
