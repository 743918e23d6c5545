# Builds driver.cpp for the host under sanitizers, or for Arm. host.py runs this, in the folder that
# it builds in.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
CSRC := $(HERE)../../../csrc
FLAGS := -std=c++20 -Og -g1 -MMD -MP -Wno-psabi -I$(HERE)shim -I$(CSRC)
ADDRESS := -fsanitize=address,undefined -fno-sanitize-recover=all
CPU := $(ADDRESS) -O0

cuda-address := $(ADDRESS)
cuda-thread := -fsanitize=thread -DTHREAD_SANITIZER
baseline := $(CPU) -DDEEPTLF_ISA=baseline
avx2 := $(CPU) -DDEEPTLF_ISA=avx2 -mavx2 -mfma
avx512 := $(CPU) -DDEEPTLF_ISA=avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma
# Without -fexpensive-optimizations, -O1 would not fuse multiply-adds as a user's build does.
arm := -static -O1 -fexpensive-optimizations -Wall -Werror -ffp-contract=fast \
	-DDEEPTLF_ISA=baseline -DEMULATED

OBJECTS := driver.o encode.o hard_forest.o soft_forest.o tree_linear.o tree_shap.o unpack.o
ifneq ($(filter cuda-%,$(TARGET)),)
OBJECTS += faults.o grid.o
vpath %.cu $(CSRC)/cuda $(HERE)
else
OBJECTS += program.o
vpath %.cpp $(CSRC)/cpu
endif
ifeq ($(TARGET),arm)
CXX := aarch64-linux-gnu-g++
# Every kernel must compile, and the link needs each one that kernels.cpp lists.
OBJECTS := driver.o $(notdir $(patsubst %.cpp,%.o,$(wildcard $(CSRC)/cpu/*.cpp)))
# Those whose instructions are counted are built as for a user. The driver calls none of the others.
encode.o hard_forest.o: arm += -O3
driver.o dense.o dispatch.o features.o gates.o kernels.o: arm += -O0
endif

driver: $(OBJECTS)
	$(CXX) $($(TARGET)) -rdynamic $^ -ldl -o $@
driver.o: $(HERE)driver.cpp
	$(CXX) $(FLAGS) $($(TARGET)) -fno-sanitize=all -c $< -o $@
grid.o: $(HERE)shim/grid.cpp
	$(CXX) $(FLAGS) $($(TARGET)) -fno-sanitize=all -c $< -o $@
%.o: %.cpp
	$(CXX) $(FLAGS) $($(TARGET)) -c $< -o $@
%.o: %.cu
	$(CXX) $(FLAGS) $($(TARGET)) -x c++ -c $< -o $@

# The operators as built with CUDA, under another name, on the two GPUs that pretend.cpp makes up.
OPERATORS := $(patsubst %.cpp,op-%.o,$(notdir $(shell grep -l DEEPTLF_RUN $(CSRC)/torch/*.cpp)))
PRETEND := -O0 -fPIC -fvisibility=hidden -isystem $(TORCH)/include -Ddeeptlf=pretended \
	-DDEEPTLF_CUDA=1 -DTORCH_TARGET_VERSION=0x020a000000000000
WRAPPED := $(shell grep -o '__wrap_\w*' $(HERE)pretend.cpp)

pretend.so: op-pretend.o $(OPERATORS)
	$(CXX) -shared $^ $(WRAPPED:__wrap_%=-Wl,--wrap=%) $(TORCH)/lib/libtorch_cpu.so -o $@
op-pretend.o: $(HERE)pretend.cpp
	$(CXX) $(FLAGS) $(PRETEND) -c $< -o $@
op-%.o: $(CSRC)/torch/%.cpp
	$(CXX) $(FLAGS) $(PRETEND) -c $< -o $@

$(OBJECTS) $(OPERATORS) op-pretend.o: $(HERE)Makefile
-include *.d
