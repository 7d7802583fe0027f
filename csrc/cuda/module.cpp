#include "api.h"
#include "binding.h"
#include "stamp.h"

using namespace dynquant;

static PyMethodDef methods[] = {method<probe>("probe"),
                                method<dequantize>("dequantize"),
                                method<arrange>("arrange"),
                                method<decode>("decode"),
                                method<tiled>("tiled"),
                                method<route>("route"),
                                method<grouped>("grouped"),
                                method<fit>("fit"),
                                {}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", nullptr, -1, methods};

PyMODINIT_FUNC PyInit__cuda() { return create_module(&definition, kBuildStamp); }
