#include "api.h"
#include "binding.h"
#include "stamp.h"
#include "step/api.h"
#include "train/api.h"
#include "trellis/api.h"

using namespace dynquant;

static PyMethodDef methods[] = {method<probe>("probe"),
                                method<dequantize>("dequantize"),
                                method<arrange>("arrange"),
                                method<decode>("decode"),
                                method<tiled>("tiled"),
                                method<route>("route"),
                                method<grouped>("grouped"),
                                method<fit>("fit"),
                                method<trellis::search>("trellis_search"),
                                method<trellis::narrow>("trellis_narrow"),
                                method<trellis::step_narrow>("trellis_step_narrow"),
                                method<trellis::rotate>("trellis_rotate"),
                                method<trellis::decode>("trellis_decode"),
                                method<trellis::step_product>("trellis_step_product"),
                                method<step::fused_product>("fused_product"),
                                method<step::float_product>("float_product"),
                                method<step::open_product>("open_product"),
                                method<step::close_product>("close_product"),
                                method<step::attend>("attend"),
                                method<step::choose_experts>("choose_experts"),
                                method<step::add>("add"),
                                method<step::begin_graph>("begin_graph"),
                                method<step::end_graph>("end_graph"),
                                method<step::replay_graph>("replay_graph"),
                                method<step::free_graph>("free_graph"),
                                method<train::copy>("train_copy"),
                                method<train::gate>("train_gate"),
                                method<train::gate_backward>("train_gate_backward"),
                                method<train::norm>("train_norm"),
                                method<train::norm_backward>("train_norm_backward"),
                                method<train::rotate>("train_rotate"),
                                method<train::move_adapters>("train_move_adapters"),
                                method<train::loss>("train_loss"),
                                method<train::loss_backward>("train_loss_backward"),
                                {}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__cuda() { return create_module(&definition, kBuildStamp); }
