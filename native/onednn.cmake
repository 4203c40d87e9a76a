# Links oneDNN: the one under KERNELSERVE_ONEDNN_ROOT, or else PyPI's, which goes into the wheel.

if(KERNELSERVE_ONEDNN_ROOT)
  set(prefixes "${KERNELSERVE_ONEDNN_ROOT}")
else()
  # pip's isolated builds install build requirements under a prefix that only sys.path reveals.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import sys; print(sys.prefix, *(p + '/../../..' for p in sys.path if p), sep=';')"
    OUTPUT_VARIABLE prefixes OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

unset(dnnl_DIR CACHE)
find_package(dnnl 3 CONFIG QUIET PATHS ${prefixes} NO_DEFAULT_PATH)
if(NOT dnnl_FOUND)
  message(FATAL_ERROR
    "oneDNN 3.x was not found. On x86-64 Linux, pip fetches it (onednn-devel-cpu-gomp; install "
    "that yourself with --no-build-isolation). Elsewhere, install an OpenMP build of oneDNN, such "
    "as conda-forge's 'onednn=*=omp*', and name its prefix:\n"
    "  pip install . -C cmake.define.KERNELSERVE_ONEDNN_ROOT=/path/to/prefix")
endif()
target_link_libraries(_native PRIVATE DNNL::dnnl)

get_target_property(library DNNL::dnnl LOCATION)
get_filename_component(library "${library}" REALPATH)
get_filename_component(library_dir "${library}" DIRECTORY)

# DT_RPATH, unlike DT_RUNPATH, wins over a different libdnnl on LD_LIBRARY_PATH.
target_link_options(_native PRIVATE -Wl,--disable-new-dtags)
if(KERNELSERVE_ONEDNN_ROOT)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "${library_dir}")
else()
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/onednn")
  install(FILES "${library}" DESTINATION kernelserve/onednn RENAME libdnnl.so.3)
  install(FILES "${library_dir}/../share/doc/onednn/LICENSE"
                "${library_dir}/../share/doc/onednn/THIRD-PARTY-PROGRAMS"
          DESTINATION kernelserve/onednn)
endif()
